#include "server/core/restore/restore.h"

#include <stdlib.h>
#include <string.h>

#include "server/core/restore/allocations.h"
#include "server/core/restore/cache.h"
#include "server/core/restore/leases.h"
#include "server/core/restore/owners.h"
#include "server/core/restore/pools.h"

static const gpupool_error memory_is_gone = {
    STATUS_LEASE_LOST, "some of its memory did not outlast a restart of the daemon, as that of the "
                       "managed and write-combined heaps never does"};

/* ---- Receipts ---- */

struct saved_receipt {
    struct call_key key; /* It has no tenant if that is gone. */
    enum status status;
    struct iovec answer;
    uint64_t lifetime;
};

static gpupool_error *read_receipt(struct restore *restore, struct saved_record record,
                                   struct saved_receipt *out)
{
    const struct stored_receipt *stored = record.bytes;
    struct record_tail tail = record_tail_of(record, sizeof *stored);
    const char *answer = record_take_bytes(&tail, stored->answer_bytes);
    const char *request_id = record_take_text(&tail, MAX_REQUEST_ID_BYTES);
    if (tail.is_overrun || stored->status >= STATUS_COUNT)
        return saved_damage("a receipt is impossible");
    struct tenant_account *account = NULL;
    TRY(restore_account(restore, stored->account, false, &account));
    *out = (struct saved_receipt){
        .key = {.tenant = account ? account->tenant : NULL,
                .request_id = *request_id ? request_id : NULL,
                .fingerprint = stored->fingerprint,
                .origin = {stored->session_id, stored->epoch}},
        .status = (enum status)stored->status,
        .answer = {(char *)answer, stored->answer_bytes},
        .lifetime = min_u64(subtract_floor(stored->expires_at, restore->saved->summary.now),
                            REQUEST_MEMORY),
    };
    return NULL;
}

static gpupool_error *restore_receipts(struct restore *restore)
{
    const struct reference *all = restore->references;
    struct saved_receipt receipt = {0};
    for (size_t i = 0; i < restore->reference_count; i++) {
        if (all[i].kind != RECORD_RECEIPT)
            continue;
        TRY(read_receipt(restore, all[i].record, &receipt));
        if (receipt.key.tenant)
            TRY(receipt_add(restore->ledger, &receipt.key, receipt.status, receipt.answer,
                            receipt.lifetime));
    }
    for (size_t i = restore->reference_count; i-- > 0;) {
        if (all[i].kind != RECORD_RECEIPT)
            continue;
        TRY(read_receipt(restore, all[i].record, &receipt));
        if (receipt.key.tenant)
            TRY(restore->tenants.remember(restore->tenants.state, &receipt.key, receipt.status,
                                          receipt.answer));
    }
    return NULL;
}

/* ---- Counters ---- */

/* This overwrites what making everything again has added to them. */
static gpupool_error *restore_counters(struct restore *restore)
{
    struct ledger *ledger = restore->ledger;
    const struct summary *summary = &restore->saved->summary;
    ledger->restore_count = summary->restore_count + 1;
    ledger->event_count = summary->event_count;
    ledger->external_baseline_bytes = summary->external_baseline_bytes;
#define OF_HEAP(name) heap->name = summary->heaps[kind].name;
#define OF_ACTIVITY(name) ledger->activity.name = summary->name;
    for (size_t kind = 0; kind < HEAP_COUNT; kind++) {
        struct heap *heap = &ledger->heaps[kind];
        STORED_HEAP_COUNTERS(OF_HEAP)
        if (heap->peak_active_bytes < heap->usage.active_bytes ||
            heap->peak_reserved_bytes < heap_reserved_bytes(heap))
            return saved_damage("a peak is below the present");
    }
    STORED_ACTIVITY_COUNTERS(OF_ACTIVITY)
    for (size_t i = 0; i < restore->reference_count; i++)
        if (restore->references[i].kind == RECORD_ACCOUNT)
            TRY(restore_account(restore, restore->references[i].serial, false,
                                &(struct tenant_account *){NULL}));
    return NULL;
}

/* ---- Losses ---- */

static gpupool_error *end_lost_leases(struct restore *restore)
{
    struct ledger *ledger = restore->ledger;
    uint64_t count_before = ledger->activity.live_leases, id = 0;
    for (struct lease *lease = lease_after(ledger, ALL_TENANTS, id); lease;
         lease = lease_after(ledger, ALL_TENANTS, id)) {
        id = lease->id;
        if (lease->limit_bytes && lease->held_bytes > lease->limit_bytes)
            return saved_damage("a lease is over its limit");
        if (lease->has_lost_memory)
            lease_lose(ledger, lease, LEASE_LOST, error_copy(&memory_is_gone));
    }
    restore->losses.lease_count = count_before - ledger->activity.live_leases;
    return NULL;
}

/* ---- The whole ---- */

static gpupool_error *restore_things(struct restore *restore)
{
    TRY(restore_leases(restore));
    TRY(restore_extents(restore));
    gpupool_error *error = restore_allocations(restore);
    if (!error)
        error = restore_owners(restore, &memory_is_gone);
    for (size_t i = 0; i < restore->shared_count; i++)
        shared_owners_review(restore->ledger, restore->shared[i]);
    TRY(error);
    return restore_cache(restore);
}

static gpupool_error *restore_all(struct restore *restore)
{
    TRY(restore_index_serials(restore));
    /* A failed device had no lease left, and its memory cannot be trusted. */
    if (!restore->saved->summary.has_failed)
        TRY(restore_things(restore));
    TRY(restore_counters(restore));
    TRY(end_lost_leases(restore));
    TRY(restore_fit_budgets(restore));
    TRY(restore_retire_holes(restore));
    return restore_receipts(restore);
}

gpupool_error *ledger_restore(struct ledger *ledger, const struct saved *saved,
                              struct tenant_hooks tenants, struct memory_hooks memory,
                              struct losses *out, struct plan *out_excess)
{
    struct restore restore = {
        .ledger = ledger, .saved = saved, .tenants = tenants, .memory = memory};
    gpupool_error *error = restore_all(&restore);
    while (error && !LIST_EMPTY(&ledger->mappings))
        mapping_close(ledger, LIST_FIRST(&ledger->mappings));
    if (error && restore.excess.count)
        plan_commit(&restore.excess, ledger->now);
    free(restore.references);
    free(restore.shared);
    *out = restore.losses;
    *out_excess = restore.excess;
    return error;
}
