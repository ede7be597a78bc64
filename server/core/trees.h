/* The orders of the books' trees, and their ids. For the core's own files. */
#pragma once

#include <string.h>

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

static inline int compare_offsets(const struct allocation *a, const struct allocation *b)
{
    return compare_u64(allocation_offset(a), allocation_offset(b));
}

static inline int compare_holds(const struct hold *a, const struct hold *b)
{
    return compare_u64(a->allocation_id, b->allocation_id);
}

/* One without a lease, as a key, comes before all others on its allocation. */
static inline int compare_family_holds(const struct hold *a, const struct hold *b)
{
    int order = compare_holds(a, b);
    return order ? order : compare_u64((uintptr_t)a->lease, (uintptr_t)b->lease);
}

static inline int compare_name_ids(const struct name *a, const struct name *b)
{
    return compare_u64(a->id, b->id);
}

static inline int compare_name_texts(const struct name *a, const struct name *b)
{
    return strcmp(a->text, b->text);
}

/* Ids are unique only within a share. */
static inline int compare_name_deadlines(const struct name *a, const struct name *b)
{
    int order =
        a->deadline != b->deadline ? compare_u64(a->deadline, b->deadline) : compare_name_ids(a, b);
    return order ? order : compare_u64((uintptr_t)a->share, (uintptr_t)b->share);
}

static inline int compare_reservations(const struct reservation *a, const struct reservation *b)
{
    return compare_u64(a->offsets->start, b->offsets->start);
}

/* The largest first. */
static inline int compare_holdings(const struct holding *a, const struct holding *b)
{
    int order = compare_u64(b->usage.active_bytes, a->usage.active_bytes);
    return order ? order : compare_lease_ids(a->lease, b->lease);
}

TREE_DEFINE(holdings, holding, by_size, compare_holdings)
TREE_DEFINE(allocations_by_offset, allocation, by_offset, compare_offsets)
TREE_DEFINE(holds_in_lease, hold, in_lease, compare_holds)
TREE_DEFINE(holds_in_family, hold, in_family, compare_family_holds)
TREE_DEFINE(names_by_id, name, by_id, compare_name_ids)
TREE_DEFINE(names_by_text, name, by_text, compare_name_texts)
TREE_DEFINE(names_by_deadline, name, by_deadline, compare_name_deadlines)
TREE_DEFINE(reservations, reservation, by_offset, compare_reservations)
TREE_DEFINE(leases_in_share, lease, in_share, compare_lease_ids)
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

static inline bool is_outer(const struct allocation *allocation)
{
    return allocation->slab || allocation->reservation;
}

/* It means nothing for one on a slab. */
static inline struct pool *pool_of(struct books *books, const struct allocation *allocation)
{
    return allocation->reservation ? &allocation->reservation->pool
                                   : &heap_of(books, allocation)->pool;
}

static inline gpupool_error *take_outer_offsets(struct heap *heap, uint64_t size, struct span **out)
{
    struct span *hole = ranges_best_fit(&heap->outer_offsets, size, 1);
    *out = hole ? ranges_take(&heap->outer_offsets, hole, hole->start, size) : NULL;
    return *out ? NULL : error_no_memory();
}
