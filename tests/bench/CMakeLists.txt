# The timed loops. The scripts build the ones that they need.
add_library(bench_worker STATIC EXCLUDE_FROM_ALL
  programs/worker.c programs/loops.c programs/contender.c programs/cache_loops.c
  programs/sockets.c)
target_link_libraries(bench_worker PUBLIC settings)

function(add_worker name)
  cmake_parse_arguments(worker "" "" "USES" ${ARGN})
  add_executable(bench_${name} EXCLUDE_FROM_ALL programs/${name}.c)
  target_link_libraries(bench_${name} PRIVATE bench_worker ${worker_USES})
endfunction()

add_worker(library USES gpupool)
add_worker(pool USES core)
add_worker(tcp)
add_worker(link)
add_worker(valkey)
add_worker(valkey_cache)
add_worker(cache USES gpupool)
add_worker(grpc_client USES grpc_c)
add_worker(grpc_server USES grpc_c)
