/* A server's memory in this process. None of this is called with the client's lock held. */
#pragma once

#include "client/src/holds.h"
#include "common/cuda/handles.h"

struct mapping {
    void *pointer;
    uint64_t size_bytes;
    bool is_writable;
    int connection; /* To the map socket. While it is open, the server keeps the memory counted. */

    void *host_addresses; /* For a memfd: the range that `pointer` is in. */
    CUcontext context;    /* On a GPU: its primary context, retained. */
    CUdevice device;
    struct cuda_mapping gpu; /* For pinned memory, where the GPU reaches it. */
    SLIST_ENTRY(mapping) in_list;
};

/* ---- map_socket.c ---- */

gpupool_error *map_socket_require_local(const struct server *server);
/* Gets a ticket, and hands it in with the descriptor, if that is not -1. On success the caller has
 * the connection and any descriptor that came back to close, and the reply for wire_free. */
struct map_answer {
    int connection, descriptor;
    PbMapResponse *reply;
};
gpupool_error *map_socket_call(struct server *server, const PbCreateMapTicketRequest *request,
                               int descriptor, struct map_answer *out);

/* ---- mapping.c ---- */

gpupool_error *mapping_open(const gpupool_lease *lease, const PbAllocation *allocation,
                            struct mapping **out);
/* Both first wait for this process's work on the GPU. Closing takes NULL. */
gpupool_error *mapping_protect(struct mapping *mapping, bool is_writable);
void mapping_close(struct mapping *mapping);

/* ---- blocks.c ---- */

/* Gives each allocation a pointer under the lease, or none. With an `attempt`, one that has a
 * pointer already gets a higher count. On failure the lease lets go of those that have none. */
gpupool_error *blocks_adopt(gpupool_lease *lease, PbAllocation *const *allocations, size_t count,
                            bool is_mapped, struct attempt *attempt, void **out);
/* With the lock held. The caller closes the mapping that it returns, without the lock. */
struct mapping *block_drop(struct block *block);
