#include "server/core/ledger.h"

#include <stdlib.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/eviction_gain.h"
#include "server/core/internal.h"

static gpupool_error *heap_init(struct heap *heap, enum heap_kind kind,
                                const struct ledger_config *config)
{
    uint64_t budget = ledger_layout_bytes(config, kind);
    TRY(pool_init(&heap->pool, budget, config->granule_bytes));
    heap->pool.heap = kind;

    /* Offsets stay below MAX_ID, so that JSON keeps them exact. */
    uint64_t end = pool_address_bytes(budget, config->granule_bytes);
    struct span *offsets = span_new(end, MAX_ID - end);
    if (!offsets)
        return error_no_memory();
    span_set_give(&heap->outer_offsets, offsets);
    return NULL;
}

gpupool_error *ledger_init(struct ledger *ledger, const struct ledger_config *config)
{
    *ledger = (struct ledger){.config = *config, .activity.cache_limit_bytes = config->cache_bytes};
    STAILQ_INIT(&ledger->ended);
    STAILQ_INIT(&ledger->retired);
    STAILQ_INIT(&ledger->uncleared);
    STAILQ_INIT(&ledger->dropped);
    TAILQ_INIT(&ledger->measured);
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++)
        TRY(heap_init(&ledger->heaps[kind], kind, config));
    return NULL;
}

void ledger_clear(struct ledger *ledger)
{
    while (!RB_EMPTY(&ledger->leases))
        lease_end(ledger, RB_ROOT(&ledger->leases));
    while (ledger->name_count)
        name_delete(ledger, name_after(ledger, ALL_TENANTS, 0));
    cache_clear(ledger);
}

void ledger_destroy(struct ledger *ledger)
{
    INVARIANT(LIST_EMPTY(&ledger->mappings));
    ledger_clear(ledger);
    cache_destroy(ledger);
    eviction_gain_destroy(&ledger->gain);
    lease_reclaim(ledger, UINT64_MAX);
    allocation_retry_clears(ledger);
    while (ledger->retired_count)
        allocation_finish_clear(ledger, true); /* The pools go too, so nobody gets their memory. */
    while (ledger->dropped_count)
        dedicated_finish_release(ledger);
    while (!RB_EMPTY(&ledger->reservations))
        reservation_free(ledger, RB_ROOT(&ledger->reservations));
    while (!SLIST_EMPTY(&ledger->accounts)) {
        struct tenant_account *account = SLIST_FIRST(&ledger->accounts);
        SLIST_REMOVE_HEAD(&ledger->accounts, in_ledger);
        RB_REMOVE(accounts_by_tenant, &ledger->accounts_by_tenant, account);
        events_clear(account);
        receipts_clear(ledger, account);
        journal_erase(ledger->journal, &account->record);
        free(account);
    }
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        pool_destroy(&ledger->heaps[i].pool);
        span_set_clear(&ledger->heaps[i].outer_offsets);
    }
}

static void expire_leases(struct ledger *ledger)
{
    while (!RB_EMPTY(&ledger->deadlines)) {
        struct lease *lease = RB_MIN(leases_by_deadline, &ledger->deadlines);
        if (lease->deadline > ledger->now)
            return;
        ledger->activity.leases_expired++;
        lease_lose(ledger, lease, LEASE_EXPIRED,
                   error_new(STATUS_LEASE_LOST, "it was not renewed within its TTL of %s",
                             format_duration(lease->ttl).text));
    }
}

static void expire_names(struct ledger *ledger)
{
    while (!RB_EMPTY(&ledger->lingering)) {
        struct name *name = RB_MIN(names_by_deadline, &ledger->lingering);
        if (name->deadline > ledger->now)
            return;
        name_delete(ledger, name);
    }
}

void ledger_advance(struct ledger *ledger, uint64_t now, uint64_t wall_now)
{
    ledger->now = max_u64(ledger->now, now);
    ledger->wall_now = wall_now;
    expire_leases(ledger);
    expire_names(ledger);
    usage_reports_lapse(ledger);
}

void ledger_renew_all(struct ledger *ledger, uint64_t now)
{
    struct lease *lease;
    ledger->now = max_u64(ledger->now, now);
    RB_FOREACH (lease, leases_by_id, &ledger->leases)
        lease_renew(ledger, lease);
}

void ledger_fail(struct ledger *ledger, const char *reason)
{
    if (!ledger->failure[0])
        text_copy(ledger->failure, sizeof ledger->failure, reason);
    ledger->activity.cache_limit_bytes = 0;
    while (!RB_EMPTY(&ledger->leases))
        lease_lose(ledger, RB_ROOT(&ledger->leases), LEASE_LOST,
                   error_new(STATUS_DEVICE_FAILED, "its device failed: %s", reason));
    ledger_clear(ledger);
}

gpupool_error *ledger_require_working(const struct ledger *ledger)
{
    if (ledger->failure[0])
        return error_new(STATUS_DEVICE_FAILED, "device %u is unavailable: %s",
                         ledger->config.device_index, ledger->failure);
    return NULL;
}

gpupool_error *ledger_require_heap(const struct ledger *ledger, enum heap_kind heap)
{
    if (ledger->config.heap_bytes[heap] == 0)
        return error_new(STATUS_NO_SUCH_HEAP, "device %u has no %s heap",
                         ledger->config.device_index, heap_name(heap));
    return NULL;
}

void ledger_commit_plan(struct ledger *ledger, struct plan *plan)
{
    struct pool *pool = plan->pool;
    struct heap *heap = &ledger->heaps[pool->heap];
    uint64_t reserved_before = pool->reserved_bytes, created_before = pool->extents_created;
    plan_commit(plan, ledger->now);

    heap->extents_created += pool->extents_created - created_before;
    if (pool != &heap->pool) {
        SUBTRACT(heap->outer_reserved_bytes, reserved_before);
        heap->outer_reserved_bytes += pool->reserved_bytes;
        reservation_review(ledger, CONTAINER_OF(pool, struct reservation, pool));
    }
    heap->peak_reserved_bytes = max_u64(heap->peak_reserved_bytes, heap_reserved_bytes(heap));
}

struct interval ledger_extent_from(struct ledger *ledger, enum heap_kind heap, uint64_t offset)
{
    struct interval extent = pool_extent_from(&ledger->heaps[heap].pool, offset);
    if (heap != HEAP_DEVICE)
        return extent;
    for (struct reservation *own = reservation_from(ledger, offset); own && extent.start == NOWHERE;
         own = RB_NEXT(reservations, NULL, own)) {
        uint64_t start = own->offsets->start;
        extent = pool_extent_from(&own->pool, subtract_floor(offset, start));
        if (extent.start != NOWHERE)
            extent = (struct interval){start + extent.start, start + extent.end};
    }
    return extent;
}
