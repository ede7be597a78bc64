#include "server/core/eviction_gain.h"

#include <stdlib.h>

#include "server/core/internal.h"

static int compare_intervals(const void *left, const void *right)
{
    const struct pool_interval *a = left, *b = right;
    if (a->pool != b->pool)
        return compare_u64((uintptr_t)a->pool, (uintptr_t)b->pool);
    return compare_u64(a->where.start, b->where.start);
}

/* Not across the border between a pool's two arenas. */
static bool can_merge(const struct pool_interval *first, const struct pool_interval *second)
{
    return first->pool == second->pool && first->where.end == second->where.start &&
           second->where.start != second->pool->arena_bytes;
}

static void merge_intervals(struct eviction_gain *gain)
{
    size_t count = 0;
    qsort(gain->intervals, gain->interval_count, sizeof *gain->intervals, compare_intervals);
    for (struct pool_interval *interval = gain->intervals;
         interval < gain->intervals + gain->interval_count; interval++) {
        if (count > 0 && can_merge(&gain->intervals[count - 1], interval))
            gain->intervals[count - 1].where.end = interval->where.end;
        else
            gain->intervals[count++] = *interval;
    }
    gain->interval_count = count;
}

static bool gains_memory(const struct allocation *allocation)
{
    return !allocation->spec.is_wrapped && !is_in_live_reservation(allocation);
}

static void add_allocation(struct ledger *ledger, struct eviction_gain *gain,
                           const struct allocation *allocation)
{
    enum heap_kind heap = allocation->spec.heap;
    uint64_t start = allocation->block.start, size = allocation->block.size;
    gain->bytes[heap] += size;
    if (!is_outer(allocation))
        gain->shared_pool_bytes[heap] += size;
    if (allocation->dedicated)
        gain->dedicated_bytes[heap] += size;
    else
        gain->intervals[gain->interval_count++] = (struct pool_interval){
            pool_of(ledger, allocation), allocation->reservation, {start, start + size}};
}

bool eviction_gain_init(struct ledger *ledger, const struct choice *choice,
                        struct eviction_gain *out)
{
    size_t most = 0;
    for (struct evictable *at = choice_next(ledger, choice, NULL); at;
         at = choice_next(ledger, choice, at))
        most += at->count;
    *out = (struct eviction_gain){0};
    if (most == 0)
        return true;
    out->intervals = malloc(most * sizeof *out->intervals);
    if (!out->intervals)
        return false;
    for (struct evictable *at = choice_next(ledger, choice, NULL); at;
         at = choice_next(ledger, choice, at))
        for (size_t i = 0; i < at->count; i++)
            if (gains_memory(at->allocations[i]))
                add_allocation(ledger, out, at->allocations[i]);
    merge_intervals(out);
    return true;
}

void eviction_gain_destroy(struct eviction_gain *gain)
{
    free(gain->intervals);
    *gain = (struct eviction_gain){0};
}

const struct eviction_gain *ledger_eviction_gain(struct ledger *ledger)
{
    if (!ledger->is_gain_stale)
        return &ledger->gain;
    for (struct tenant_account *account = SLIST_FIRST(&ledger->accounts); account;
         account = SLIST_NEXT(account, in_ledger))
        account->evictable_bytes = 0;
    for (struct evictable *at = choice_next(ledger, NULL, NULL); at;
         at = choice_next(ledger, NULL, at))
        for (size_t i = 0; i < at->count; i++)
            if (gains_memory(at->allocations[i]))
                at->account->evictable_bytes += at->allocations[i]->block.size;
    /* An empty one can only understate what can be had. */
    eviction_gain_destroy(&ledger->gain);
    ledger->is_gain_stale = !eviction_gain_init(ledger, NULL, &ledger->gain);
    return &ledger->gain;
}

uint64_t account_evictable_bytes(struct ledger *ledger, const struct tenant_account *account)
{
    ledger_eviction_gain(ledger);
    return account->evictable_bytes;
}

/* The index of the first interval after `first` that lies in another pool. */
static size_t end_of_pool(const struct eviction_gain *gain, size_t first)
{
    size_t end = first;
    while (end < gain->interval_count && gain->intervals[end].pool == gain->intervals[first].pool)
        end++;
    return end;
}

static struct offer offer_with(struct pool *pool, const struct pool_interval *intervals,
                               size_t interval_count, struct interval *returning,
                               size_t returning_count)
{
    struct interval *all = malloc((interval_count + returning_count + 1) * sizeof *all);
    if (!all)
        return pool_offer(pool, returning, returning_count);
    for (size_t i = 0; i < interval_count; i++)
        all[i] = intervals[i].where;
    for (size_t i = 0; i < returning_count; i++)
        all[interval_count + i] = returning[i];
    struct offer offer = pool_offer(pool, all, interval_count + returning_count);
    free(all);
    return offer;
}

struct offer eviction_gain_offer(const struct eviction_gain *gain, struct pool *pool,
                                 struct interval *returning, size_t returning_count)
{
    for (size_t i = 0; i < gain->interval_count; i++)
        if (gain->intervals[i].pool == pool)
            return offer_with(pool, &gain->intervals[i], end_of_pool(gain, i) - i, returning,
                              returning_count);
    return pool_offer(pool, returning, returning_count);
}

uint64_t eviction_gain_stranded_bytes(const struct eviction_gain *gain,
                                      const struct tenant_account *account)
{
    uint64_t bytes = 0;
    for (size_t first = 0, end; first < gain->interval_count; first = end) {
        const struct pool_interval *interval = &gain->intervals[first];
        end = end_of_pool(gain, first);
        if (interval->reservation && (!account || interval->reservation->account == account))
            bytes += offer_with(interval->pool, interval, end - first, NULL, 0).spare_bytes;
    }
    return bytes;
}
