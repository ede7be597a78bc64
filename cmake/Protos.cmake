# The messages as C, and as one descriptor set for whoever reads them at run time.
file(GLOB own_protos CONFIGURE_DEPENDS ${PROJECT_SOURCE_DIR}/proto/gpupool/v1/*.proto)
set(generated_dir ${PROJECT_BINARY_DIR}/generated)
set(descriptor_set ${generated_dir}/gpupool.binpb)

set(proto_names
  google/protobuf/any google/protobuf/duration google/protobuf/timestamp google/protobuf/wrappers
  google/rpc/status google/rpc/error_details grpc/health/v1/health
  grpc/reflection/v1/reflection grpc/reflection/v1alpha/reflection)
foreach(proto IN LISTS own_protos)
  get_filename_component(name ${proto} NAME_WE)
  list(APPEND proto_names gpupool/v1/${name})
endforeach()
list(TRANSFORM proto_names APPEND .proto OUTPUT_VARIABLE proto_files)
list(TRANSFORM proto_names PREPEND ${generated_dir}/ OUTPUT_VARIABLE stems)
list(TRANSFORM stems APPEND .pb-c.c OUTPUT_VARIABLE generated_sources)
list(TRANSFORM stems APPEND .pb-c.h OUTPUT_VARIABLE generated_headers)

set(protoc ${PROTOC_C} -I${PROJECT_SOURCE_DIR}/proto -I${PROJECT_SOURCE_DIR}/common/rpc
  -I${PROTOBUF_PROTO_DIR} --c_out=${generated_dir})
file(GLOB_RECURSE standard_protos ${PROJECT_SOURCE_DIR}/common/rpc/*.proto)
# Reflection reads the descriptor set with these messages, which the set itself does not need.
list(APPEND generated_sources ${generated_dir}/google/protobuf/descriptor.pb-c.c)

file(MAKE_DIRECTORY ${generated_dir})
add_custom_command(
  OUTPUT ${generated_sources} ${generated_headers} ${descriptor_set}
  COMMAND ${protoc} google/protobuf/descriptor.proto
  COMMAND ${protoc} --include_imports --include_source_info --descriptor_set_out=${descriptor_set}
    ${proto_files}
  DEPENDS ${own_protos} ${standard_protos}
  COMMENT "Compiling the protos")

add_library(messages STATIC ${generated_sources})
target_include_directories(messages SYSTEM PUBLIC ${generated_dir})
target_link_libraries(messages PUBLIC PkgConfig::protobuf_c)
