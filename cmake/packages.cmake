# `cmake --build build --target package` makes a tarball and, where dpkg is installed, a .deb.
set(CPACK_PACKAGE_NAME ferrule)
set(CPACK_PACKAGE_VENDOR "The Ferrule maintainers")
set(CPACK_PACKAGE_CONTACT "${CPACK_PACKAGE_VENDOR}")
set(CPACK_PACKAGE_DESCRIPTION
  "Stock libibverbs loads Ferrule as a provider, with no RDMA hardware, kernel
module or daemon. It speaks RoCEv2 and Ultra Ethernet Transport. Only programs
that are started with `ferrule run` see its devices.")
set(CPACK_PACKAGE_FILE_NAME "ferrule-${PROJECT_VERSION}-linux-${CMAKE_SYSTEM_PROCESSOR}")
set(CPACK_GENERATOR TGZ)
set(CPACK_SOURCE_GENERATOR "")

find_program(DPKG_SHLIBDEPS dpkg-shlibdeps)
if(DPKG_SHLIBDEPS)
  list(APPEND CPACK_GENERATOR DEB)
endif()
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION net)
# Every dpkg reads it.
set(CPACK_DEBIAN_COMPRESSION_TYPE gzip)
# Ferrule finds libibverbs at run time and does not link it, so dpkg-shlibdeps misses it. Where the
# system's is too old, a program can bring its own.
set(CPACK_DEBIAN_PACKAGE_DEPENDS libibverbs1)
set(CPACK_DEBIAN_PACKAGE_RECOMMENDS "libibverbs1 (>= 36)")
if(GLIBC_SYSROOT)
  # Dpkg-shlibdeps would name this system's packages.
  file(STRINGS "${GLIBC_SYSROOT}/usr/include/features.h" minor REGEX "^#define.__GLIBC_MINOR__")
  string(REGEX MATCH "[0-9]+" minor "${minor}")
  string(APPEND CPACK_DEBIAN_PACKAGE_DEPENDS ", libc6 (>= 2.${minor}), libgcc-s1 | libgcc1")
else()
  set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
endif()
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ibverbs-utils, libibverbs-dev, perftest, rdmacm-utils")

include(CPack)
