# Cargo does the building. This file drives it and lays out the installation.
cmake_minimum_required(VERSION 3.21)

file(STRINGS Cargo.toml version REGEX "^version = " LIMIT_COUNT 1)
string(REGEX MATCH "[0-9.]+" version "${version}")
project(Ferrule VERSION ${version} LANGUAGES C
  DESCRIPTION "A software RDMA device for libibverbs, with the Ultra Ethernet verbs")

find_program(CARGO cargo HINTS "$ENV{CARGO_HOME}/bin" "$ENV{HOME}/.cargo/bin" REQUIRED)
find_path(IBVERBS_INCLUDE_DIR infiniband/verbs.h HINTS ENV IBVERBS_INCLUDE_DIR REQUIRED
  DOC "The folder of rdma-core's infiniband/verbs.h, from which Ferrule's header is made")
set(GLIBC_SYSROOT "" CACHE PATH "The folder of an older glibc to build for, if not this system's")

# Every build type but Debug is optimised, the empty one included.
set(profile "$<IF:$<CONFIG:Debug>,dev,release>")

# The build folder is laid out like a prefix, so bin/ferrule and lib/pkgconfig work in place.
set(stage "${PROJECT_BINARY_DIR}")
add_custom_target(ferrule-cargo ALL
  COMMAND "${CMAKE_COMMAND}" "-DCARGO=${CARGO}" "-DPROFILE=${profile}"
    "-DSOURCE=${PROJECT_SOURCE_DIR}" "-DSTAGE=${stage}"
    "-DIBVERBS_INCLUDE_DIR=${IBVERBS_INCLUDE_DIR}" "-DGLIBC_SYSROOT=${GLIBC_SYSROOT}"
    -P "${PROJECT_SOURCE_DIR}/cmake/cargo-build.cmake"
  BYPRODUCTS "${stage}/bin/ferrule" "${stage}/lib/libferrule.so"
  USES_TERMINAL VERBATIM)
configure_file(cmake/ferrule.pc.in "${stage}/lib/pkgconfig/ferrule.pc" @ONLY)

# For find_package, and for a project that takes this one in with FetchContent.
include(CMakePackageConfigHelpers)
set(package "${stage}/lib/cmake/Ferrule")
configure_file(cmake/FerruleConfig.cmake "${package}/FerruleConfig.cmake" COPYONLY)
write_basic_package_version_file("${package}/FerruleConfigVersion.cmake"
  COMPATIBILITY SameMinorVersion)
if(NOT PROJECT_IS_TOP_LEVEL)
  file(MAKE_DIRECTORY "${stage}/include/ferrule")
  include("${package}/FerruleConfig.cmake")
  add_dependencies(Ferrule::ferrule ferrule-cargo)
  add_dependencies(Ferrule::command ferrule-cargo)
endif()

# As a plain provider, libibverbs looks for the library under the number of its private ABI.
file(MAKE_DIRECTORY "${stage}/lib/libibverbs")
foreach(abi 34 57 59 64 65)
  file(CREATE_LINK ../libferrule.so "${stage}/lib/libibverbs/libferrule-rdmav${abi}.so" SYMBOLIC)
endforeach()

if(SKBUILD)
  # Pip puts these folders of a wheel into the environment's own prefix. It makes no links.
  set(bin "${SKBUILD_SCRIPTS_DIR}")
  set(top "${SKBUILD_DATA_DIR}/")
else()
  set(bin bin)
  set(top "")
  install(DIRECTORY "${stage}/lib/libibverbs" DESTINATION lib)
  install(FILES provider-cfg/ferrule.driver DESTINATION share/ferrule)
  include(cmake/python.cmake)
endif()

# The headers have a folder of their own: only programs that ask for them see this verbs.h.
# The driver file stays out of /etc for the same reason.
install(PROGRAMS "${stage}/bin/ferrule" DESTINATION "${bin}")
install(FILES "${stage}/lib/libferrule.so" DESTINATION "${top}lib")
install(DIRECTORY "${stage}/share/" DESTINATION "${top}share")
install(DIRECTORY "${stage}/lib/cmake" "${stage}/lib/pkgconfig" DESTINATION "${top}lib")
install(DIRECTORY "${stage}/include/ferrule" DESTINATION "${top}include")
install(FILES LICENSE-APACHE LICENSE-MIT DESTINATION "${top}share/doc/ferrule")
install(FILES examples/ru_hello.c examples/ru_launcher.c
  DESTINATION "${top}share/doc/ferrule/examples")

if(PROJECT_IS_TOP_LEVEL)
  include(cmake/packages.cmake)
endif()
