/* A plan changes which addresses of a pool are backed. It is made and committed under the device's
 * lock, and carried out in between without it. A pool has at most one plan at a time. */
#pragma once

#include "server/pool/pool.h"

enum step_outcome {
    STEP_NOT_RUN, /* Everything is as it was. */
    STEP_DONE,
    STEP_DROPPED, /* The extent left `from` but did not reach `to`, and is released. */
    STEP_STUCK,   /* The driver would not take the extent back. It is never used again. */
};

/* With `from` alone an extent is released, with `to` alone created and cleared, with both moved. */
struct step {
    struct span *from, *to;
    uint64_t handle;           /* Set by whoever creates the extent. */
    enum step_outcome outcome; /* Set by whoever runs the step. Steps run in order. */
};

struct plan {
    struct pool *pool;
    struct step *steps;
    size_t count, capacity;
    struct span_set held; /* Ready memory that the block will need, kept from other takers. */
};

#define NOWHERE UINT64_MAX

/* Plans for a block that pool_take could not find, when the driver has `room_bytes` to give. Once
 * the plan, which may be empty, is done, the block is ready at *out_start. That is NOWHERE if
 * memory is lacking. */
gpupool_error *plan_block(struct pool *pool, uint64_t size, uint64_t alignment, uint64_t room_bytes,
                          struct plan *out, uint64_t *out_start);

/* The same, but it creates only large extents, so it may need more room. */
gpupool_error *plan_block_on_large(struct pool *pool, uint64_t size, uint64_t alignment,
                                   uint64_t room_bytes, struct plan *out, uint64_t *out_start);
uint64_t plan_count_new_small_extents(const struct plan *plan);

/* Plans to release up to `max_steps` free extents that no block has left since `idle_since`. */
gpupool_error *plan_trim(struct pool *pool, uint64_t idle_since, size_t max_steps,
                         struct plan *out);

/* Plans to release free extents until they make up `bytes`, or none is left. */
gpupool_error *plan_release(struct pool *pool, uint64_t bytes, struct plan *out);

/* Plans new extents of up to `bytes` in all, as large as can be, on addresses that nothing uses. */
gpupool_error *plan_spares(struct pool *pool, uint64_t bytes, struct plan *out);

/* Plans to back exactly that interval with one extent. The plan is empty unless an extent of that
 * size could lie there, and none does. */
gpupool_error *plan_extent_at(struct pool *pool, struct interval where, struct plan *out);

/* Records each step by its outcome, and ends the plan. It cannot fail. */
void plan_commit(struct plan *plan, uint64_t now);
