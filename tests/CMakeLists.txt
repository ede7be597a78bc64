pkg_check_modules(cmocka REQUIRED IMPORTED_TARGET cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_subdirectory(bench)
add_subdirectory(fake_cuda)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE core rpc PkgConfig::cmocka)
  add_test(NAME ${name} COMMAND ${name})
endforeach()

# The library's scenarios, which tests/integration runs against its daemons.
sources_in(scenario_sources programs)
add_executable(scenarios ${scenario_sources})
target_link_libraries(scenarios PRIVATE gpupool settings)

add_executable(conformance gpu/conformance.c)
target_link_libraries(conformance PRIVATE backend core)
add_executable(probe gpu/probe.c)
target_link_libraries(probe PRIVATE cuda_loader)
