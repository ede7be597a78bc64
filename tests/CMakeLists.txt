require_module(cmocka cmocka)
set(CMAKE_RUNTIME_OUTPUT_DIRECTORY ${PROJECT_BINARY_DIR}/tests)

add_subdirectory(bench)
add_subdirectory(fake_nss)
add_subdirectory(fuzz)
add_subdirectory(soak)

file(GLOB unit_tests CONFIGURE_DEPENDS unit/test_*.c)
foreach(source IN LISTS unit_tests)
  get_filename_component(name ${source} NAME_WE)
  add_executable(${name} ${source})
  target_link_libraries(${name} PRIVATE device rpc PkgConfig::cmocka)
  # cmocka 2 deprecates macros whose successors cmocka 1 lacks.
  target_compile_options(${name} PRIVATE -Wno-deprecated-declarations)
  add_test(NAME ${name} COMMAND ${name})
endforeach()
target_link_libraries(test_loop PRIVATE fuzzed)
target_link_options(test_loop PRIVATE LINKER:--wrap=epoll_wait)

# The library's scenarios, which tests/integration runs against its daemons.
sources_in(scenario_sources programs)
add_executable(scenarios ${scenario_sources})
target_link_libraries(scenarios PRIVATE gpupool settings)

add_executable(conformance gpu/conformance.c)
target_link_libraries(conformance PRIVATE backend core)
add_executable(probe gpu/probe.c)
target_link_libraries(probe PRIVATE cuda_loader)

# The simulator defines the threads, the clock, the log and the vault that server/device uses.
sources_in(sim_sources sim)
add_executable(sim ${sim_sources} ${PROJECT_SOURCE_DIR}/server/trust/guest_list.c)
target_link_libraries(sim PRIVATE device)
foreach(name malloc calloc reallocarray strdup open_memstream free clock_gettime thread_id pthread_self
    close fcntl getrlimit ledger_check journal_create journal_close journal_commit journal_trim
    entry_evict cache_give_up_page device_shrink_cache)
  target_link_options(sim PRIVATE LINKER:--wrap=${name})
endforeach()
add_test(NAME sim COMMAND sim --seeds 30 --steps 10000 --cover)
add_test(NAME sim_sweep COMMAND sim --sweep)
