/* A server's memory in this process. It calls the driver, so none of it runs under the lock. */
#pragma once

#include "client/src/base/state.h"
#include "client/src/memory/gpus.h"
#include "common/cuda/mapping.h"

struct mapping {
    void *pointer;
    uint64_t size_bytes;
    int connection; /* To the map socket. While it is open, the server keeps the memory counted. */

    void *host_addresses; /* For a memfd: the start of the addresses that `pointer` is among. */
    CUcontext context;    /* On a GPU: its primary context, retained. */
    gpu_set reached_by;
    struct cuda_mapping gpu; /* For pinned memory, where the GPU reaches it. */
    SLIST_ENTRY(mapping) in_list;
};

SLIST_HEAD(mappings, mapping);

gpupool_error *mapping_open(const gpupool_lease *lease, const PbAllocation *allocation,
                            struct mapping **out);
/* These first wait for this process's work on the GPUs. Closing takes NULL. */
gpupool_error *mapping_protect(struct mapping *mapping, bool is_writable);
void mapping_close(struct mapping *mapping);
void mappings_close_all(struct mappings *mappings);
/* Closes those whose wait failed, as it does during a graph capture. It would spoil another
 * capture, so it is only for the program's own calls that allocate or give back. */
void mappings_finish_closing(void);
/* For a client that has no mapping left. */
void mappings_release_contexts(gpupool_client *client);
