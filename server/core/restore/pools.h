/* Restores the pools' extents, and afterwards deals with the memory that no block has. */
#pragma once

#include "server/core/restore/state.h"

/* Where something lay, and lies now. */
struct pool_place {
    struct pool *pool;
    struct reservation *reservation; /* Or NULL. */
    uint64_t start;
};

gpupool_error *restore_find_place(const struct restore *restore, uint64_t heap,
                                  uint64_t reservation_serial, uint64_t start,
                                  struct pool_place *out);

/* Comes before each draw, since an overdrawn reservation could not even be ended. It takes NULL. */
gpupool_error *restore_check_draw(const struct reservation *reservation, uint64_t bytes);

gpupool_error *restore_extents(struct restore *restore);

/* Releases the free memory and the entries that a lowered budget has no room for, and fails if that
 * is not enough. For the device heap's shared pool, it leaves the plan in `excess`. */
gpupool_error *restore_fit_budgets(struct restore *restore);

/* Nobody knows what the last daemon had yet to clear, so all that is free is cleared again. */
gpupool_error *restore_retire_holes(struct restore *restore);
