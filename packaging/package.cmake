# What CPack says of every package.
set(CPACK_PACKAGE_NAME gpupool)
set(CPACK_PACKAGE_CONTACT "The gpupool maintainers")
set(CPACK_PACKAGE_DESCRIPTION_SUMMARY "Leased GPU memory over gRPC")
set(CPACK_PACKAGE_DESCRIPTION "The daemon gpupoold with its vault, the gpupool command, the driver for Kubernetes, and libgpupool with its headers.")
set(CPACK_DEBIAN_FILE_NAME DEB-DEFAULT)
set(CPACK_DEBIAN_PACKAGE_SECTION admin)
set(CPACK_DEBIAN_PACKAGE_CONTROL_EXTRA ${CMAKE_CURRENT_LIST_DIR}/postinst ${CMAKE_CURRENT_LIST_DIR}/prerm)
set(CPACK_DEBIAN_PACKAGE_CONTROL_STRICT_PERMISSION ON)
