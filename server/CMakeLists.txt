sources_in(core_sources core)
add_library(core STATIC ${core_sources})
target_link_libraries(core PUBLIC common)

sources_in(backend_sources backend)
add_library(backend STATIC ${backend_sources})
target_link_libraries(backend PUBLIC common cuda_loader PkgConfig::uv PkgConfig::crypto)

sources_in(device_sources device)
add_library(device STATIC ${device_sources} log.c log_format.c)
target_link_libraries(device PUBLIC core backend PkgConfig::jansson)
if(GPUPOOL_CHECK_INVARIANTS)
  target_compile_definitions(device PRIVATE GPUPOOL_CHECK_INVARIANTS)
endif()

sources_in(service_sources service)
sources_in(trust_sources trust)
sources_in(daemon_sources .)
list(FILTER daemon_sources EXCLUDE REGEX "/log(_format)?.c$")
add_executable(gpupoold ${daemon_sources} ${service_sources} ${trust_sources})
target_link_libraries(gpupoold PRIVATE device rpc PkgConfig::jansson PkgConfig::systemd PkgConfig::http PkgConfig::inih)
set_source_files_properties(service/reflection.c PROPERTIES
  COMPILE_DEFINITIONS DESCRIPTOR_SET_PATH="${descriptor_set}" OBJECT_DEPENDS ${descriptor_set})
target_link_options(gpupoold PRIVATE LINKER:--as-needed)
