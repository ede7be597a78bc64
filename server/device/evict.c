#include "server/device/evict.h"

#include "server/core/dry_run.h"
#include "server/device/cache_pages.h"
#include "server/device/dedicated.h"
#include "server/device/descriptors.h"
#include "server/device/lock.h"
#include "server/device/reclaim.h"

/* A choice, and how its dry run went. */
struct trial {
    struct choice choice;
    size_t chosen_count;
    unsigned lacks;
};

/* A refusal at a limit is recorded only in the dry run's ledger, or not at all. */
static gpupool_error *record_limit(struct ledger *ledger, struct demand demand,
                                   const struct choice *choice, gpupool_error *error)
{
    if (!error_is(error, STATUS_LIMIT_EXCEEDED))
        return error;
    if (!demand.batch)
        return event_record(ledger, EVENT_REFUSED, reservation_subject(demand.terms), HEAP_DEVICE,
                            error);
    const struct lease *lease =
        lease_find(ledger, tenant_scope(choice->account->tenant), demand.batch->lease_id);
    if (!lease)
        return error;
    return alloc_batch_refuse_at_limit(ledger, demand.batch, lease, error);
}

static gpupool_error *try_choice(struct device *device, struct demand demand, struct trial *trial)
{
    struct dry_run *dry_run = NULL;
    trial->chosen_count = choice_count(&device->ledger, &trial->choice);
    TRY(dry_run_new(&device->ledger, demand, &trial->choice, &dry_run));
    device_leave(device);
    gpupool_error *error = dry_run_execute(dry_run, &trial->lacks);
    device_reenter(device);
    return error;
}

/* Widens the choice as little as cures its present lacks, by bisection. It is left as it is if
 * nothing does. */
static gpupool_error *cure(struct device *device, struct demand demand, struct trial *trial,
                           bool *out_is_cured)
{
    struct ledger *ledger = &device->ledger;
    struct choice too_few = trial->choice;
    unsigned lacks = trial->lacks;
    uint64_t before = ledger->use_count + 1;
    *out_is_cured = false;
    for (;;) {
        size_t left = choice_count_rest(ledger, &too_few, lacks, before);
        if (left == 0)
            return NULL;
        /* The first try takes all, to learn whether anything cures it. */
        size_t added = *out_is_cured ? (left + 1) / 2 : left;
        struct trial next = {.choice = too_few};
        uint64_t last_use = choice_widen(ledger, &next.choice, lacks, added);
        TRY(try_choice(device, demand, &next));
        if (next.lacks == lacks) {
            too_few = next.choice;
        } else {
            *trial = next;
            *out_is_cured = true;
            before = last_use;
        }
    }
}

static gpupool_error *choose(struct device *device, struct demand demand, struct trial *trial)
{
    TRY(choice_init(&device->ledger, demand, &trial->choice));
    TRY(try_choice(device, demand, trial));
    for (bool is_cured = true; trial->lacks && is_cured;)
        TRY(cure(device, demand, trial, &is_cured));
    return NULL;
}

/* A dry run knows nothing of a tenant's descriptors. */
static gpupool_error *check_descriptors(const struct device *device,
                                        const struct alloc_batch *batch, struct tenant *tenant)
{
    uint64_t count = 0;
    for (size_t i = 0; i < batch->count; i++) {
        const struct allocation_spec *spec = &batch->items[i]->spec;
        if (spec->is_mappable)
            count += dedicated_descriptor_count(device, spec->heap, false);
    }
    TRY(descriptors_take(tenant, count));
    descriptors_give_back(tenant, count);
    return NULL;
}

gpupool_error *device_evict_for(struct device *device, struct demand demand,
                                struct eviction_attempt *attempt)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    INVARIANT(!demand.batch || demand.batch->placed == 0);
    struct ledger *ledger = &device->ledger;
    struct trial trial;
    attempt->should_retry = false;
    if (!ledger_has_evictables(ledger))
        return NULL;
    /* One that was chosen may have been opened meanwhile, and the rest would go in vain. */
    do {
        device_finish_reclaiming(device);
        gpupool_error *error = choose(device, demand, &trial);
        TRY(record_limit(ledger, demand, &trial.choice, error));
    } while (!trial.lacks && choice_count(ledger, &trial.choice) != trial.chosen_count);

    if (trial.lacks) {
        attempt->lacks = trial.lacks;
    } else if (trial.chosen_count == 0) {
        attempt->should_retry = !attempt->was_found_free;
        attempt->was_found_free = true;
    } else {
        if (demand.batch) {
            struct lease *lease = NULL;
            TRY(lease_require(ledger, demand.batch->scope, demand.batch->lease_id, &lease));
            TRY(check_descriptors(device, demand.batch, trial.choice.account->tenant));
        }
        choice_evict(ledger, &trial.choice, demand);
        /* No entry is to stay where a name had to go for memory. */
        if (trial.choice.last_uses[HEAP_DEVICE] && !trial.choice.is_confined)
            device_shrink_cache(device, UINT64_MAX);
        device_finish_reclaiming(device);
        attempt->should_retry = true;
    }
    return NULL;
}
