# The messages as C, and as one descriptor set for whoever reads them at run time.
file(GLOB own_protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/gpupool/v1/*.proto)
set(generated_dir ${PROJECT_BINARY_DIR}/generated)
set(descriptor_set ${generated_dir}/gpupool.binpb)

set(proto_names
  google/protobuf/any google/protobuf/duration google/protobuf/timestamp
  google/rpc/status grpc/health/v1/health)
foreach(proto IN LISTS own_protos)
  get_filename_component(name ${proto} NAME_WE)
  list(APPEND proto_names gpupool/v1/${name})
endforeach()
list(TRANSFORM proto_names APPEND .proto OUTPUT_VARIABLE proto_files)
list(TRANSFORM proto_names PREPEND ${generated_dir}/ OUTPUT_VARIABLE stems)
list(TRANSFORM stems APPEND .pb-c.c OUTPUT_VARIABLE generated_sources)
list(TRANSFORM stems APPEND .pb-c.h OUTPUT_VARIABLE generated_headers)

file(MAKE_DIRECTORY ${generated_dir})
add_custom_command(
  OUTPUT ${generated_sources} ${generated_headers} ${descriptor_set}
  COMMAND ${PROTOC_C} -I${PROJECT_SOURCE_DIR}/proto -I${PROJECT_SOURCE_DIR}/common/rpc
    -I${GRPC_PROTO_DIR} -I${PROTOBUF_PROTO_DIR} --c_out=${generated_dir}
    --include_imports --descriptor_set_out=${descriptor_set} ${proto_files}
  DEPENDS ${own_protos} ${PROJECT_SOURCE_DIR}/common/rpc/google/rpc/status.proto
  COMMENT "Compiling the protos")

add_library(messages STATIC ${generated_sources})
target_include_directories(messages SYSTEM PUBLIC ${generated_dir})
target_link_libraries(messages PUBLIC PkgConfig::protobuf_c)
