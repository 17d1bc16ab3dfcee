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
set(CPACK_DEBIAN_PACKAGE_SHLIBDEPS ON)
# Ferrule finds libibverbs at run time and does not link it, so dpkg-shlibdeps misses it.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libibverbs1 (>= 36)")
set(CPACK_DEBIAN_PACKAGE_SUGGESTS "ibverbs-utils, libibverbs-dev, perftest, rdmacm-utils")

include(CPack)
