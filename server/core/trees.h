/* The orders of the ledger's trees. For the core's own files. */
#pragma once

#include <string.h>

#include "server/core/allocation.h"

static inline int compare_lease_ids(const struct lease *a, const struct lease *b)
{
    return compare_u64(a->id, b->id);
}

static inline int compare_deadlines(const struct lease *a, const struct lease *b)
{
    if (a->deadline != b->deadline)
        return compare_u64(a->deadline, b->deadline);
    return compare_lease_ids(a, b);
}

static inline int compare_lease_keys(const struct lease *a, const struct lease *b)
{
    return strcmp(a->key, b->key);
}

static inline int compare_accounts(const struct tenant_account *a, const struct tenant_account *b)
{
    return compare_u64((uintptr_t)a->tenant, (uintptr_t)b->tenant);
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
    if (a->allocation_id != b->allocation_id)
        return compare_holds(a, b);
    return compare_u64((uintptr_t)a->lease, (uintptr_t)b->lease);
}

static inline int compare_name_ids(const struct name *a, const struct name *b)
{
    return compare_u64(a->id, b->id);
}

static inline int compare_name_texts(const struct name *a, const struct name *b)
{
    return strcmp(a->text, b->text);
}

/* Ids are unique only within an account. */
static inline int compare_name_deadlines(const struct name *a, const struct name *b)
{
    if (a->deadline != b->deadline)
        return compare_u64(a->deadline, b->deadline);
    if (a->id != b->id)
        return compare_name_ids(a, b);
    return compare_u64((uintptr_t)a->account, (uintptr_t)b->account);
}

static inline int compare_reservations(const struct reservation *a, const struct reservation *b)
{
    return compare_u64(a->offsets->start, b->offsets->start);
}

/* The largest first. */
static inline int compare_heap_usages(const struct lease_heap_usage *a,
                                      const struct lease_heap_usage *b)
{
    if (a->usage.active_bytes != b->usage.active_bytes)
        return compare_u64(b->usage.active_bytes, a->usage.active_bytes);
    return compare_lease_ids(a->lease, b->lease);
}

/* The largest first. */
static inline int compare_name_heap_usages(const struct name_heap_usage *a,
                                           const struct name_heap_usage *b)
{
    if (a->bytes != b->bytes)
        return compare_u64(b->bytes, a->bytes);
    int order = compare_name_texts(a->name, b->name);
    if (order != 0)
        return order;
    return compare_u64((uintptr_t)a->name->account, (uintptr_t)b->name->account);
}

static inline int compare_last_uses(const struct evictable *a, const struct evictable *b)
{
    return compare_u64(a->last_use, b->last_use);
}

TREE_DEFINE(name_heap_usages, name_heap_usage, by_size, compare_name_heap_usages)
TREE_DEFINE(evictables, evictable, by_last_use, compare_last_uses)
TREE_DEFINE(heap_usages, lease_heap_usage, by_size, compare_heap_usages)
TREE_DEFINE(allocations_by_offset, allocation, by_offset, compare_offsets)
TREE_DEFINE(holds_in_lease, hold, in_lease, compare_holds)
TREE_DEFINE(holds_in_family, hold, in_family, compare_family_holds)
TREE_DEFINE(names_by_id, name, by_id, compare_name_ids)
TREE_DEFINE(names_by_text, name, by_text, compare_name_texts)
TREE_DEFINE(names_by_deadline, name, by_deadline, compare_name_deadlines)
TREE_DEFINE(reservations, reservation, by_offset, compare_reservations)
TREE_DEFINE(leases_in_account, lease, in_account, compare_lease_ids)
TREE_DEFINE(leases_by_id, lease, by_id, compare_lease_ids)
TREE_DEFINE(leases_by_key, lease, by_key, compare_lease_keys)
TREE_DEFINE(accounts_by_tenant, tenant_account, by_tenant, compare_accounts)
TREE_DEFINE(leases_by_deadline, lease, by_deadline, compare_deadlines)
TREE_DEFINE(allocations_by_id, allocation, by_id, compare_allocation_ids)
TREE_DEFINE(allocations_in_lease, allocation, in_lease, compare_allocation_ids)
