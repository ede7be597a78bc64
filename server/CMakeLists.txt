# The simulator and the tests link single layers, so those are libraries.
sources_in(core_sources journal pool core)
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC common PRIVATE xxhash_header)

sources_in(backend_sources backend)
add_library(backend STATIC ${backend_sources})
target_link_libraries(backend PUBLIC common cuda_loader PkgConfig::uv PkgConfig::crypto)

sources_in(base_sources base)
file(GLOB vault_sources CONFIGURE_DEPENDS vault/*.c)
add_library(base STATIC ${base_sources} ${vault_sources})
target_link_libraries(base PUBLIC service)

sources_in(device_sources device)
add_library(device STATIC ${device_sources})
target_link_libraries(device PUBLIC core backend base)

sources_in(vault_program_sources vault/program)
add_executable(gpupool-vault ${vault_program_sources})
target_link_libraries(gpupool-vault PRIVATE base)

sources_in(daemon_sources trust config node handlers grpc direct http map_socket daemon)
add_executable(gpupoold ${daemon_sources})
target_link_libraries(gpupoold PRIVATE device rpc PkgConfig::jansson PkgConfig::http)
set_source_files_properties(grpc/reflection_service.c PROPERTIES
  COMPILE_DEFINITIONS DESCRIPTOR_SET_PATH="${descriptor_set}" OBJECT_DEPENDS ${descriptor_set})
target_link_options(gpupoold PRIVATE LINKER:--as-needed)
