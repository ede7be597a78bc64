# With libFuzzer these are fuzzers, which run.py runs. Without it they are tests, which replay their
# corpus and a fixed number of seeded mutations.
option(GPUPOOL_LIBFUZZER "Link the fuzz targets with libFuzzer; needs clang" OFF)

# The programs' own objects, so that nothing is compiled twice. As an archive, they give way to a
# stand-in that defines the same functions.
add_library(fuzzed STATIC fuzz.c
  "$<FILTER:$<TARGET_OBJECTS:gpupoold>,EXCLUDE,/main\\.c\\.o$>"
  "$<FILTER:$<TARGET_OBJECTS:gpupool-vault>,EXCLUDE,/main\\.c\\.o$>"
  "$<FILTER:$<TARGET_OBJECTS:cli>,INCLUDE,/(trace|or_exit)\\.c\\.o$>"
  "$<FILTER:$<TARGET_OBJECTS:gpupool-dra>,INCLUDE,/(allocation|claim|spelling)\\.c\\.o$>")
add_dependencies(fuzzed gpupoold gpupool-vault gpupool-dra cli)
target_link_libraries(fuzzed PUBLIC device rpc grpc_c)

add_library(rig OBJECT rig.c rig_calls.c rig_maps.c)
target_link_libraries(rig PUBLIC fuzzed)
sources_in(direct_rig_sources direct)
add_library(direct_rig OBJECT ${direct_rig_sources})
target_link_libraries(direct_rig PUBLIC fuzzed)
target_link_options(direct_rig INTERFACE LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc)
add_library(replay OBJECT replay.c)
target_link_libraries(replay PUBLIC settings)
add_custom_target(fuzzers)

function(add_fuzzer name mutations)
  add_executable(fuzz_${name} fuzz_${name}.c)
  target_link_libraries(fuzz_${name} PRIVATE fuzzed ${ARGN})
  add_dependencies(fuzzers fuzz_${name})
  if(GPUPOOL_LIBFUZZER)
    target_link_options(fuzz_${name} PRIVATE -fsanitize=fuzzer)
  else()
    target_link_libraries(fuzz_${name} PRIVATE replay)
    add_test(NAME fuzz_${name}
      COMMAND fuzz_${name} ${mutations} ${CMAKE_CURRENT_SOURCE_DIR}/corpus/${name})
  endif()
endfunction()

add_fuzzer(claim 5000)
add_fuzzer(config 3000)
add_fuzzer(direct 60 rig direct_rig)
add_fuzzer(frames 20000)
add_fuzzer(journal 1500)
add_fuzzer(map_socket 200 rig)
add_fuzzer(requests 150 rig)
add_fuzzer(ring 40 rig direct_rig)
add_fuzzer(text 5000)
add_fuzzer(vault 500)
add_fuzzer(wire 25000)
target_include_directories(fuzz_claim PRIVATE ${PROJECT_SOURCE_DIR}/client/include)
target_sources(fuzz_journal PRIVATE rich_journal.c)
target_link_options(fuzz_vault PRIVATE LINKER:--wrap=accept4)
target_sources(fuzz_requests PRIVATE compose.c inspect.c)
target_link_options(fuzz_ring PRIVATE LINKER:--wrap=ring_receive,--wrap=ring_send)
