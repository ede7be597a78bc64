add_library(nss_fake SHARED hosts.c)
target_link_libraries(nss_fake PRIVATE settings)
set_target_properties(nss_fake PROPERTIES
  SOVERSION 2 LIBRARY_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/fake_nss)
