file(GLOB common_sources CONFIGURE_DEPENDS *.c manual/*.c)
add_library(common STATIC ${common_sources})
target_link_libraries(common PUBLIC settings PRIVATE xxhash_header m)

sources_in(rpc_sources rpc)
add_library(rpc STATIC ${rpc_sources})
target_link_libraries(rpc PUBLIC common messages PRIVATE grpc_c PkgConfig::uv PkgConfig::ssl PkgConfig::crypto)

sources_in(cuda_sources cuda)
add_library(cuda_loader STATIC ${cuda_sources})
target_link_libraries(cuda_loader PUBLIC common cuda_headers ${CMAKE_DL_LIBS})

sources_in(service_sources service)
add_library(service STATIC ${service_sources})
target_link_libraries(service PUBLIC common PkgConfig::uv PkgConfig::jansson)
