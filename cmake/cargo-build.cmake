# Runs Cargo and copies what it made into STAGE, laid out as it is installed.
#
# Cargo's own messages say where each product is, so CARGO_TARGET_DIR and its configuration files
# are honoured without being read here.
#
# usage: cmake -DCARGO=... -DPROFILE=... -DSOURCE=... -DSTAGE=... -DIBVERBS_INCLUDE_DIR=...
#              -DGLIBC_SYSROOT=... -P <this>
cmake_minimum_required(VERSION 3.21)

# Unset is how a plain `cargo build` has it; any other value would rebuild the crate.
if(IBVERBS_INCLUDE_DIR STREQUAL "/usr/include")
  unset(ENV{IBVERBS_INCLUDE_DIR})
else()
  set(ENV{IBVERBS_INCLUDE_DIR} "${IBVERBS_INCLUDE_DIR}")
endif()
# An empty value unsets it.
set(ENV{GLIBC_SYSROOT} "${GLIBC_SYSROOT}")
if(GLIBC_SYSROOT)
  # For the C of dependencies. From glibc 2.38 on, the headers rename `sscanf` and `strtol`.
  set(ENV{CFLAGS} "$ENV{CFLAGS} '--sysroot=${GLIBC_SYSROOT}'")
  set(ENV{CC_SHELL_ESCAPED_FLAGS} 1)
endif()

file(MAKE_DIRECTORY "${STAGE}/bin" "${STAGE}/lib")
execute_process(
  COMMAND "${CARGO}" build --locked --profile "${PROFILE}" --message-format json-render-diagnostics
  WORKING_DIRECTORY "${SOURCE}"
  OUTPUT_VARIABLE messages
  COMMAND_ERROR_IS_FATAL ANY)

# Sets `result` to the first group of `pattern` in Cargo's messages.
function(find_product result pattern)
  if(NOT messages MATCHES "${pattern}")
    message(FATAL_ERROR "Cargo did not report the ${result}")
  endif()
  set(${result} "${CMAKE_MATCH_1}" PARENT_SCOPE)
endfunction()

# A running program may have the old file mapped, so it is replaced and never rewritten.
function(stage from to)
  file(COPY_FILE "${from}" "${STAGE}/${to}.new")
  file(RENAME "${STAGE}/${to}.new" "${STAGE}/${to}")
endfunction()

find_product(command "\"executable\":\"([^\"]*/ferrule)\"")
find_product(library "\"([^\"]*/libferrule\\.so)\"")
find_product(generated "\"out_dir\":\"([^\"]*/ferrule-[0-9a-f]+/out)\"")

stage("${command}" bin/ferrule)
stage("${library}" lib/libferrule.so)
foreach(header infiniband/verbs.h ferrule/faults.h ferrule/ultra_ethernet.h)
  configure_file("${generated}/include/${header}" "${STAGE}/include/ferrule/${header}" COPYONLY)
endforeach()

# Not among Wireshark's plug-ins, where it would clash with a user's own copy.
foreach(script uet.lua xrc.lua)
  configure_file("${SOURCE}/src/bin/ferrule/dissector/${script}" "${STAGE}/share/ferrule/${script}" COPYONLY)
endforeach()

# The command describes itself.
function(complete shell to)
  execute_process(COMMAND "${command}" completions ${shell}
    OUTPUT_VARIABLE script COMMAND_ERROR_IS_FATAL ANY)
  file(WRITE "${STAGE}/share/${to}" "${script}")
endfunction()

complete(bash bash-completion/completions/ferrule)
complete(fish fish/vendor_completions.d/ferrule.fish)
complete(zsh zsh/site-functions/_ferrule)
file(REMOVE_RECURSE "${STAGE}/share/man")
execute_process(COMMAND "${command}" man-pages "${STAGE}/share/man/man1" COMMAND_ERROR_IS_FATAL ANY)
include("${CMAKE_CURRENT_LIST_DIR}/man-pages.cmake")
