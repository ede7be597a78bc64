/* The small helpers that the core's own files have in common. */
#pragma once

#include "common/limits.h"
#include "server/core/ledger.h"
#include "server/core/trees.h"

/* Not zero, below MAX_ID, and this device's. The caller checks that it is not in use. */
static inline uint64_t ledger_random_id(const struct ledger *ledger)
{
    return (ledger->config.random() % (MAX_ID / ID_SLOTS - 1) + 1) * ID_SLOTS +
           ledger->config.id_slot;
}

/* The parent, or a lease that has none. */
static inline struct lease *head_of(struct lease *lease)
{
    return lease->parent ? lease->parent : lease;
}

/* Whether the head of a family, or any of its children, has a hold on the allocation. */
static inline bool family_has_hold(struct lease *head, uint64_t id)
{
    const struct hold *hold =
        RB_NFIND(holds_in_family, &head->family_holds, &(struct hold){.allocation_id = id});
    return hold && hold->allocation_id == id;
}

static inline struct usage usage_of(const struct allocation *allocation)
{
    if (allocation->spec.is_wrapped)
        return (struct usage){.count = 1};
    return (struct usage){allocation->block.size, allocation->spec.size_bytes, 1};
}

static inline void count_change(uint64_t *counter, enum ledger_change change, uint64_t amount)
{
    if (change == LEDGER_ADD)
        *counter += amount;
    else
        SUBTRACT(*counter, amount);
}

static inline void usage_change(struct usage *total, enum ledger_change change, struct usage amount)
{
    count_change(&total->active_bytes, change, amount.active_bytes);
    count_change(&total->requested_bytes, change, amount.requested_bytes);
    count_change(&total->count, change, amount.count);
}

static inline struct heap *heap_of(struct ledger *ledger, const struct allocation *allocation)
{
    return &ledger->heaps[allocation->spec.heap];
}

/* Whether it lies outside its heap's shared pool. */
static inline bool is_outer(const struct allocation *allocation)
{
    return allocation->dedicated || allocation->reservation;
}

static inline bool is_in_live_reservation(const struct allocation *allocation)
{
    return allocation->reservation && allocation->reservation->lease;
}

/* It means nothing for one with dedicated memory. */
static inline struct pool *pool_of(struct ledger *ledger, const struct allocation *allocation)
{
    if (allocation->reservation)
        return &allocation->reservation->pool;
    return &heap_of(ledger, allocation)->pool;
}

static inline gpupool_error *take_outer_offsets(struct heap *heap, uint64_t size, struct span **out)
{
    struct span *hole = span_set_best_fit(&heap->outer_offsets, size, 1);
    if (!hole)
        return error_no_memory();
    *out = span_set_take(&heap->outer_offsets, hole, hole->start, size);
    if (!*out)
        return error_no_memory();
    return NULL;
}
