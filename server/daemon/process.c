#include "server/daemon/process.h"

#include <malloc.h>
#include <signal.h>
#include <stdlib.h>

#include "common/limits.h"
#include "common/service/standard_descriptors.h"
#include "server/daemon/ulimits.h"

enum { MALLOC_FROM_HEAP_BYTES = 2 * PIECE_BYTES, MALLOC_KEPT_BYTES = 16 * MIB };

void process_prepare(void)
{
    /* A write to a closed pipe, past ulimit -f, or to a terminal from the background. */
    (void)signal(SIGPIPE, SIG_IGN);
    (void)signal(SIGXFSZ, SIG_IGN);
    (void)signal(SIGTTOU, SIG_IGN);
    standard_descriptors_fill();
    ulimits_raise();
    /* The daemon runs no kernels, so the driver need not load its compilers. */
    setenv("CUDA_FORCE_PRELOAD_LIBRARIES", "0", 0);
    /* Copies allocate and free megabytes at a time, which malloc would keep giving back. */
    mallopt(M_MMAP_THRESHOLD, MALLOC_FROM_HEAP_BYTES);
    mallopt(M_TRIM_THRESHOLD, MALLOC_KEPT_BYTES);
}
