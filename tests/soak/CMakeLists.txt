# The clients that the scripts of this folder run. They are scenarios, like those of programs/.
add_library(soak_support OBJECT ../programs/scenario.c ../programs/gpu.c)
target_link_libraries(soak_support PUBLIC settings)
target_include_directories(soak_support PUBLIC ${PROJECT_SOURCE_DIR}/client/include)

add_executable(soak_clients holder.c worker.c worker_cache.c worker_steps.c)
target_link_libraries(soak_clients PRIVATE soak_support gpupool)

# The product's own objects, linked again so that their allocations pass through tripwire.c.
function(add_swept name product)
  add_executable(${name} tripwire.c $<TARGET_OBJECTS:${product}> ${ARGN})
  target_link_libraries(${name} PRIVATE $<TARGET_PROPERTY:${product},LINK_LIBRARIES> settings)
  target_link_options(${name} PRIVATE LINKER:--as-needed,--export-dynamic-symbol=faults_inject
    LINKER:--wrap=malloc,--wrap=calloc,--wrap=realloc,--wrap=reallocarray,--wrap=strdup,--wrap=free)
endfunction()

add_swept(swept_daemon gpupoold)
target_compile_definitions(swept_daemon PRIVATE SWEEPS_THE_DAEMON)
target_link_options(swept_daemon PRIVATE LINKER:--wrap=ledger_check)
add_swept(swept_client gpupool tour.c)
target_link_libraries(swept_client PRIVATE soak_support)
