# Tests in C, built as a user's program would be: against an installed Ferrule.
#
#     cmake -S c-tests -B build/c-tests -DCMAKE_PREFIX_PATH=PREFIX && cmake --build build/c-tests
#     PREFIX/bin/ferrule run --netdev lo -- build/c-tests/verbs-tests bytes.inline_data
cmake_minimum_required(VERSION 3.21)
project(FerruleTests LANGUAGES C CXX)

set(CMAKE_C_STANDARD 11)
set(CMAKE_CXX_STANDARD 17)
set(CMAKE_C_EXTENSIONS OFF)
set(CMAKE_CXX_EXTENSIONS OFF)
add_compile_options(-Wall -Wextra -Werror -g -O1)

find_package(PkgConfig REQUIRED)
find_package(Threads REQUIRED)
pkg_check_modules(FERRULE REQUIRED IMPORTED_TARGET ferrule)

# These must not be linked with Ferrule.
add_executable(dlopen-client loading/dlopen.c)
add_executable(gid-types loading/gid_types.c)
add_library(ibverbs-future SHARED loading/future.c)
add_library(old-dlsym SHARED loading/old_dlsym.c)
add_library(rdma-kernel SHARED loading/rdma_kernel.c)
add_library(has-buffer SHARED loading/has_buffer.c)
add_library(quick-clock SHARED loading/quick_clock.c)
foreach(target dlopen-client gid-types ibverbs-future old-dlsym quick-clock rdma-kernel)
  target_compile_definitions(${target} PRIVATE _GNU_SOURCE)
  target_link_libraries(${target} ${CMAKE_DL_LIBS})
endforeach()
target_link_libraries(gid-types ibverbs)
target_link_libraries(ibverbs-future -Wl,--no-as-needed ibverbs)

link_libraries(PkgConfig::FERRULE)
# CMake would make them system headers, whose warnings the compiler hides.
set(CMAKE_NO_SYSTEM_FROM_IMPORTED ON)

# Each file beside this one is a topic.
file(GLOB sources CONFIGURE_DEPENDS *.c support/*.c)
add_executable(verbs-tests ${sources})
target_compile_definitions(verbs-tests PRIVATE _GNU_SOURCE)
target_link_libraries(verbs-tests Threads::Threads ${CMAKE_DL_LIBS})

# Any library that is linked with Ferrule will do.
add_library(uses-ferrule SHARED loading/has_buffer.c)
target_link_options(uses-ferrule PRIVATE -Wl,--no-as-needed)

add_executable(header-c11 header/c11.c)
add_executable(header-cxx17 header/cxx17.cpp)

add_executable(ru_hello ../examples/ru_hello.c)
add_executable(ru_launcher ../examples/ru_launcher.c)

# The program that the scripted UET peer talks to.
add_executable(ru-driver uet/driver.c
  support/buffer.c support/check.c support/child.c support/endpoint.c support/job.c)
target_compile_definitions(ru-driver PRIVATE _GNU_SOURCE)

# The topics that go through stock librdmacm.
pkg_check_modules(RDMACM REQUIRED IMPORTED_TARGET librdmacm)
file(GLOB sources CONFIGURE_DEPENDS cm/*.c support/*.c)
add_executable(cm-tests ${sources})
target_compile_definitions(cm-tests PRIVATE _GNU_SOURCE)
target_link_libraries(cm-tests PkgConfig::RDMACM Threads::Threads)

# The topics about `ferrule check` and --adversarial.
file(GLOB sources CONFIGURE_DEPENDS check/*.c support/*.c)
add_executable(check-tests ${sources})
target_compile_definitions(check-tests PRIVATE _GNU_SOURCE)
target_link_libraries(check-tests Threads::Threads)

# The topics about the life of a process. The tests build those in sanitized/ themselves.
add_library(early-handlers SHARED guest/libraries/early_handlers.c)
target_compile_definitions(early-handlers PRIVATE _GNU_SOURCE)
add_library(plugin MODULE guest/libraries/plugin.c)
set_property(TARGET early-handlers plugin PROPERTY LINK_LIBRARIES "")
file(GLOB sources CONFIGURE_DEPENDS guest/*.c support/*.c)
add_executable(guest-tests ${sources} cm/ids.c)
target_compile_definitions(guest-tests PRIVATE _GNU_SOURCE)
target_link_libraries(guest-tests early-handlers PkgConfig::RDMACM Threads::Threads ${CMAKE_DL_LIBS})
set_property(TARGET guest-tests PROPERTY ENABLE_EXPORTS ON)

# Only the test of Open MPI needs this one.
pkg_check_modules(MPI IMPORTED_TARGET ompi-c)
if(MPI_FOUND)
  add_executable(mpi-allreduce mpi/allreduce.c)
  set_property(TARGET mpi-allreduce PROPERTY LINK_LIBRARIES PkgConfig::MPI)
endif()
