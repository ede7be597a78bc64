/* The orders of the books' trees, and their ids. For the core's own files. */
#pragma once

#include "common/limits.h"
#include "server/core/books.h"

static inline int compare_lease_ids(const struct lease *a, const struct lease *b)
{
    return compare_u64(a->id, b->id);
}

static inline int compare_deadlines(const struct lease *a, const struct lease *b)
{
    return a->deadline != b->deadline ? compare_u64(a->deadline, b->deadline)
                                      : compare_lease_ids(a, b);
}

static inline int compare_allocation_ids(const struct allocation *a, const struct allocation *b)
{
    return compare_u64(a->id, b->id);
}

static inline int compare_addresses(const struct allocation *a, const struct allocation *b)
{
    return compare_u64(a->block->start, b->block->start);
}

/* The largest first. */
static inline int compare_holdings(const struct holding *a, const struct holding *b)
{
    int order = compare_u64(b->usage.active_bytes, a->usage.active_bytes);
    return order ? order : compare_lease_ids(a->lease, b->lease);
}

TREE_DEFINE(holdings, holding, by_size, compare_holdings)
TREE_DEFINE(allocations_by_address, allocation, by_address, compare_addresses)
TREE_DEFINE(leases_by_id, lease, by_id, compare_lease_ids)
TREE_DEFINE(leases_by_deadline, lease, by_deadline, compare_deadlines)
TREE_DEFINE(allocations_by_id, allocation, by_id, compare_allocation_ids)
TREE_DEFINE(allocations_in_lease, allocation, in_lease, compare_allocation_ids)

/* Not zero, below MAX_ID, and this device's. The caller checks that it is not in use. */
static inline uint64_t books_random_id(const struct books *books)
{
    uint64_t count = books->config.device_count;
    return (books->config.random() % (MAX_ID / count - 1) + 1) * count + books->config.device_index;
}

/* Adds to a count that all devices share, unless that would pass the limit. */
static inline bool account_charge(_Atomic uint64_t *count, uint64_t amount, uint64_t limit)
{
    uint64_t seen = atomic_load(count);
    while (range_fits(seen, amount, limit))
        if (atomic_compare_exchange_weak(count, &seen, seen + amount))
            return true;
    return false;
}

static inline struct usage usage_of(const struct allocation *allocation)
{
    return (struct usage){allocation->block->size, allocation->spec.size_bytes, 1};
}

static inline void usage_add(struct usage *total, struct usage part)
{
    total->active_bytes += part.active_bytes;
    total->requested_bytes += part.requested_bytes;
    total->count += part.count;
}

static inline void usage_subtract(struct usage *total, struct usage part)
{
    total->active_bytes -= part.active_bytes;
    total->requested_bytes -= part.requested_bytes;
    total->count -= part.count;
}

static inline struct heap *heap_of(struct books *books, const struct allocation *allocation)
{
    return &books->heaps[allocation->spec.heap];
}
