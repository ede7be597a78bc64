#include "server/device/reserve.h"

#include "server/device/addresses.h"
#include "server/device/cache_pages.h"
#include "server/device/evict.h"
#include "server/device/plans.h"
#include "server/device/reclaim.h"
#include "server/device/sample.h"

/* Whether it takes more than the driver and the cache have now. */
static bool needs_reclaiming(struct device *device, uint64_t reserve_bytes)
{
    return reserve_bytes > ledger_ready_whole_bytes(&device->ledger, HEAP_DEVICE);
}

/* Hits may take cache while the lock is dropped, so it looks again after every step. */
static gpupool_error *make_room(struct device *device, const struct lease_terms *terms)
{
    for (struct eviction_attempt attempt = {0};;) {
        struct plan plan;
        if (needs_reclaiming(device, terms->reserve_bytes))
            device_finish_reclaiming(device);
        TRY(reservation_find_lacks(&device->ledger, terms, &attempt.lacks));
        if (attempt.lacks) {
            TRY(device_evict_for(device, (struct demand){.terms = terms}, &attempt));
            if (!attempt.should_retry)
                return reservation_refuse(&device->ledger, terms, attempt.lacks);
            continue;
        }
        if (terms->reserve_bytes <= ledger_room(&device->ledger, HEAP_DEVICE))
            return NULL;
        if (device_shrink_cache(device,
                                ledger_cache_to_yield(&device->ledger, terms->reserve_bytes)))
            continue;
        TRY(ledger_plan_room(&device->ledger, HEAP_DEVICE, terms->reserve_bytes, &plan));
        if (plan.count)
            TRY(device_run_plan(device, &plan));
        else
            device_finish_reclaiming(device);
    }
}

gpupool_error *device_reserve(struct device *device, struct lease_terms terms, struct lease **out)
{
    INVARIANT(device_is_locked_by_its_thread(device));
    INVARIANT(terms.reserve_bytes > 0);
    device_sample_free(device);
    if (needs_reclaiming(device, terms.reserve_bytes) && device_has_backlog(device)) {
        TRY(device_await_all_reclaiming(device));
        device_sample_free(device);
    }
    unsigned lacks = 0;
    TRY(reservation_find_lacks(&device->ledger, &terms, &lacks));
    /* Nothing is evicted until it has its addresses, which can fail too. */
    if (lacks && (!ledger_has_evictables(&device->ledger) ||
                  terms.reserve_bytes > device->ledger.config.heap_bytes[HEAP_DEVICE]))
        return reservation_refuse(&device->ledger, &terms, lacks);

    TRY(device_reserve_addresses(device, &terms));
    gpupool_error *error = make_room(device, &terms);
    if (!error)
        error = lease_acquire(&device->ledger, &terms, out);
    if (error)
        device_free_addresses(device, &terms);
    return error;
}
