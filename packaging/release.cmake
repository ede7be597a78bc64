# CPack's settings for a release's .deb and .rpm. GPUPOOL_TREE becomes /usr.
include(${CMAKE_CURRENT_LIST_DIR}/package.cmake)
set(CPACK_INSTALLED_DIRECTORIES $ENV{GPUPOOL_TREE} usr)
set(CPACK_PACKAGE_FILE_NAME gpupool)
set(CPACK_PACKAGE_VENDOR ${CPACK_PACKAGE_CONTACT})

# passwd and shadow-utils have useradd.
set(CPACK_DEBIAN_PACKAGE_DEPENDS "libc6 (>= 2.28), passwd")
execute_process(COMMAND uname -m OUTPUT_VARIABLE machine OUTPUT_STRIP_TRAILING_WHITESPACE)
string(REPLACE x86_64 amd64 machine ${machine})
string(REPLACE aarch64 arm64 CPACK_DEBIAN_PACKAGE_ARCHITECTURE ${machine})

set(CPACK_RPM_FILE_NAME RPM-DEFAULT)
set(CPACK_RPM_PACKAGE_LICENSE Apache-2.0)
set(CPACK_RPM_PACKAGE_DESCRIPTION ${CPACK_PACKAGE_DESCRIPTION})
set(CPACK_RPM_PACKAGE_AUTOREQPROV no)
set(CPACK_RPM_PACKAGE_REQUIRES "glibc >= 2.28")
set(CPACK_RPM_PACKAGE_REQUIRES_POST shadow-utils)
set(CPACK_RPM_POST_INSTALL_SCRIPT_FILE ${CMAKE_CURRENT_LIST_DIR}/postinst)
set(CPACK_RPM_PRE_UNINSTALL_SCRIPT_FILE ${CMAKE_CURRENT_LIST_DIR}/prerm)
set(CPACK_RPM_COMPRESSION_TYPE gzip)
# The files go in as they are.
set(CPACK_RPM_SPEC_INSTALL_POST /bin/true)
set(CPACK_RPM_SPEC_MORE_DEFINE "%define _build_id_links none")
# Other packages own these folders.
set(CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION
  lib/cmake lib/systemd lib/systemd/system share/pkgconfig share/man share/man/man1
  share/bash-completion share/bash-completion/completions share/zsh share/zsh/site-functions
  share/fish share/fish/vendor_completions.d)
list(TRANSFORM CPACK_RPM_EXCLUDE_FROM_AUTO_FILELIST_ADDITION PREPEND /usr/)
