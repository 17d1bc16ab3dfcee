# A user's project. It fetches Ferrule from FERRULE_URL, or else finds an installed one.
cmake_minimum_required(VERSION 3.21)
project(Client LANGUAGES C)

if(FERRULE_URL)
  include(FetchContent)
  FetchContent_Declare(Ferrule GIT_REPOSITORY "${FERRULE_URL}" GIT_TAG main)
  FetchContent_MakeAvailable(Ferrule)
else()
  find_package(Ferrule 0.1 REQUIRED)
endif()

add_executable(ru_hello ../../examples/ru_hello.c)
target_link_libraries(ru_hello PRIVATE Ferrule::ferrule)

enable_testing()
add_test(NAME device COMMAND Ferrule::command run --netdev lo -- ibv_devinfo)
