/* The allocations of one request. They are placed one by one, and count together at the commit.
 *
 * A hit is alloc_batch_place and then alloc_batch_commit, under one hold of the lock. If placing
 * leaves an item over, that is a miss: the device's thread then alternates alloc_batch_plan, the
 * backend's work and alloc_batch_place until all are placed. */
#pragma once

#include "server/core/model.h"
#include "server/core/receipts.h"

struct alloc_batch {
    uint64_t lease_id;
    struct scope scope;
    struct origin origin;
    struct call_key call; /* For a receipt with the ids. It is all zero for none. */
    struct allocation **items;
    size_t count, placed;
    uint64_t drawing_bytes;    /* Of those placed, what draws on the reservation. */
    enum heap_kind short_heap; /* Where it last lacked memory. */
    /* Its last OUT_OF_MEMORY was for lack of quota instead, which eviction might cure. */
    bool lacks_quota;
    bool lacks_small_extents; /* Or there was room, but only in those. */
    /* How many its next plan may create, in a heap that saves them. Whoever runs it sets this. */
    uint64_t small_extents_left;
    uint64_t charged_bytes; /* What it last asked of the quota. */
    uint64_t planned_start; /* Where the last plan made room for the next item, or NOWHERE. */
    struct pool *planned_pool;
    bool skips_reservation; /* The reservation cannot hold the next item. */
    bool is_confined;       /* Nor may anything else. */
    bool is_prechecked;     /* It might fit as a whole. */
    /* Freed memory is on its way back. So rather than make do with a worse block, or be refused
     * dedicated memory, it gives OUT_OF_MEMORY. */
    bool can_wait;
    bool keeps_to_cache; /* The driver has refused, so plans must not make the pools grow. */
};

/* These two need no lock. A batch that is freed must be committed or hold no blocks. */
gpupool_error *alloc_batch_init(struct alloc_batch *batch, struct scope scope, uint64_t lease_id,
                                const struct allocation_spec *specs, size_t count);
void alloc_batch_destroy(struct alloc_batch *batch);

/* On one heap or, with HEAP_COUNT, on all. */
uint64_t alloc_batch_bytes(const struct ledger *ledger, const struct alloc_batch *batch,
                           enum heap_kind heap);
/* Places items from ready memory until one does not fit. */
gpupool_error *alloc_batch_place(struct ledger *ledger, struct alloc_batch *batch);
/* Takes a step towards placing the next item. It gives a plan, or dedicated memory for the backend
 * to make, or neither; alloc_batch_place comes next. OUT_OF_MEMORY if nothing would help. */
gpupool_error *alloc_batch_plan(struct ledger *ledger, struct alloc_batch *batch, struct plan *out,
                                struct dedicated **out_dedicated);
/* Places the next item on the dedicated memory that the backend has made. */
void alloc_batch_take_dedicated(struct ledger *ledger, struct alloc_batch *batch,
                                struct dedicated *dedicated);
/* Gives a fully placed batch to its lease, if that still lives and may have it. */
gpupool_error *alloc_batch_commit(struct ledger *ledger, struct alloc_batch *batch,
                                  uint64_t *out_ids);
/* Gives back the blocks that it has placed. */
void alloc_batch_abort(struct ledger *ledger, struct alloc_batch *batch);
/* Counts an aborted batch as refused for its lacks, and gives the error with the figures. */
gpupool_error *alloc_batch_refuse(struct ledger *ledger, struct alloc_batch *batch, unsigned lacks);
/* Passes the error on, and records it if it is LIMIT_EXCEEDED. */
gpupool_error *alloc_batch_refuse_at_limit(struct ledger *ledger, const struct alloc_batch *batch,
                                           const struct lease *lease, gpupool_error *error);
