sources_in(common_sources .)
add_library(common STATIC ${common_sources})
target_link_libraries(common PUBLIC settings)

sources_in(rpc_sources rpc)
add_library(rpc STATIC ${rpc_sources})
target_link_libraries(rpc PUBLIC common messages PRIVATE PkgConfig::grpc PkgConfig::uv PkgConfig::crypto)
if(GPUPOOL_CHECK_INVARIANTS)
  target_compile_definitions(rpc PRIVATE GPUPOOL_CHECK_INVARIANTS)
endif()

sources_in(cuda_sources cuda)
add_library(cuda_loader STATIC ${cuda_sources})
target_link_libraries(cuda_loader PUBLIC common cuda_headers ${CMAKE_DL_LIBS})
