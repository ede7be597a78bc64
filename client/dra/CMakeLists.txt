require_module(curl libcurl)

add_custom_command(
  OUTPUT ${generated_dir}/kubelet.pb-c.c ${generated_dir}/kubelet.pb-c.h
  COMMAND ${PROTOC_C} -I${CMAKE_CURRENT_SOURCE_DIR} --c_out=${generated_dir} kubelet.proto
  DEPENDS kubelet.proto
  COMMENT "Compiling the kubelet's messages")
add_library(kubelet_messages STATIC ${generated_dir}/kubelet.pb-c.c)
target_link_libraries(kubelet_messages PUBLIC messages)

file(GLOB dra_sources CONFIGURE_DEPENDS *.c)
add_executable(gpupool-dra ${dra_sources}
  "$<FILTER:$<TARGET_OBJECTS:cli>,INCLUDE,/(new_token|openssl_error|or_exit|strings)\\.c\\.o$>")
target_link_libraries(gpupool-dra PRIVATE gpupool rpc service cuda_loader kubelet_messages
  PkgConfig::curl PkgConfig::http PkgConfig::crypto)
target_link_options(gpupool-dra PRIVATE LINKER:--as-needed)
