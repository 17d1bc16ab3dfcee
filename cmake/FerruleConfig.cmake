# Defines two targets:
#
#   Ferrule::ferrule   the library, the Ultra Ethernet verbs.h, and libibverbs
#   Ferrule::command   the `ferrule` command, as in add_test(NAME t COMMAND Ferrule::command run ...)
if(TARGET Ferrule::ferrule)
  return()
endif()

# Relative to this file, so that the prefix can be moved.
get_filename_component(_ferrule_prefix "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

add_library(Ferrule::ferrule SHARED IMPORTED GLOBAL)
set_target_properties(Ferrule::ferrule PROPERTIES
  IMPORTED_LOCATION "${_ferrule_prefix}/lib/libferrule.so"
  IMPORTED_SONAME libferrule.so
  INTERFACE_INCLUDE_DIRECTORIES "${_ferrule_prefix}/include/ferrule"
  INTERFACE_LINK_LIBRARIES ibverbs)

add_executable(Ferrule::command IMPORTED GLOBAL)
set_target_properties(Ferrule::command PROPERTIES
  IMPORTED_LOCATION "${_ferrule_prefix}/bin/ferrule")

unset(_ferrule_prefix)
