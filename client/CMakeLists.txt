set(version_script ${CMAKE_CURRENT_SOURCE_DIR}/src/libgpupool.map)
sources_in(library_sources src)
add_library(gpupool SHARED ${library_sources})
target_include_directories(gpupool PUBLIC
  $<BUILD_INTERFACE:${CMAKE_CURRENT_SOURCE_DIR}/include> $<INSTALL_INTERFACE:${CMAKE_INSTALL_INCLUDEDIR}>)
target_link_libraries(gpupool PRIVATE rpc cuda_loader PkgConfig::crypto)
# nodelete: gRPC's threads, and the table's exit handler, outlive a dlclose.
target_link_options(gpupool PRIVATE LINKER:--version-script=${version_script},-z,nodelete,--as-needed)
set_target_properties(gpupool PROPERTIES
  VERSION ${PROJECT_VERSION} SOVERSION 0 LINK_DEPENDS ${version_script})

sources_in(cli_sources cli)
add_executable(cli ${cli_sources})
target_link_libraries(cli PRIVATE gpupool common cuda_loader PkgConfig::jansson PkgConfig::crypto)
set(map_page ${CMAKE_CURRENT_SOURCE_DIR}/cli/commands/map/page.html)
set_source_files_properties(cli/commands/map/html.c PROPERTIES
  COMPILE_DEFINITIONS MAP_PAGE_PATH="${map_page}" OBJECT_DEPENDS ${map_page})
set_target_properties(cli PROPERTIES OUTPUT_NAME gpupool)
