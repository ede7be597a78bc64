#include "server/core/capacity.h"

#include "server/core/eviction_gain.h"
#include "server/core/internal.h"

/* How many entries of the retired, dropped and closing lists one reading looks at. Leaving some out
 * can only understate what can be had, which keeps the promises. */
enum { MAX_RETURNING = 256 };

/* New managed memory is cleared by the GPU, so it is on the GPU from the start. */
static uint64_t reserved_on_device(const struct ledger *ledger)
{
    return heap_reserved_bytes(&ledger->heaps[HEAP_DEVICE]) +
           heap_reserved_bytes(&ledger->heaps[HEAP_MANAGED]);
}

void ledger_set_driver_free(struct ledger *ledger, uint64_t free_bytes)
{
    uint64_t before = ledger->free_and_reserved_bytes;
    ledger->free_and_reserved_bytes = free_bytes + reserved_on_device(ledger);
    usage_reports_discount(ledger, subtract_floor(ledger->free_and_reserved_bytes, before));
    ledger->external_baseline_bytes =
        max_u64(ledger->external_baseline_bytes, ledger->free_and_reserved_bytes);
}

static uint64_t driver_free(const struct ledger *ledger)
{
    return subtract_floor(ledger->free_and_reserved_bytes, reserved_on_device(ledger));
}

/* How much other processes have grown, beyond what reports account for. */
static uint64_t unreported_growth(const struct ledger *ledger)
{
    INVARIANT(ledger->external_baseline_bytes >= ledger->free_and_reserved_bytes);
    uint64_t rise = ledger->external_baseline_bytes - ledger->free_and_reserved_bytes;
    return subtract_floor(rise, ledger->measured_own_bytes);
}

/* An estimate of how much of that they have taken of the external reservations. */
static uint64_t drawn_by_others(const struct ledger *ledger)
{
    return min_u64(unreported_growth(ledger), ledger->guessable_bytes);
}

void ledger_forget_excess_growth(struct ledger *ledger)
{
    SUBTRACT(ledger->external_baseline_bytes, unreported_growth(ledger) - drawn_by_others(ledger));
}

static uint64_t promised(const struct ledger *ledger)
{
    INVARIANT(ledger->guessable_bytes <= ledger->undrawn_bytes);
    return ledger->undrawn_bytes - drawn_by_others(ledger);
}

/* What the shared pools leave free in the driver. */
static uint64_t kept_free(const struct ledger *ledger)
{
    return max_u64(ledger->config.headroom_bytes, ledger->config.slack_bytes) + promised(ledger);
}

/* What is left of a heap's budget if it first gives back so much. A reservation counts in full,
 * whoever draws on it. */
static uint64_t in_budget_after(const struct ledger *ledger, enum heap_kind heap, uint64_t bytes)
{
    uint64_t taken = heap_reserved_bytes(&ledger->heaps[heap]);
    if (heap == HEAP_DEVICE)
        taken += ledger->unbacked_bytes;
    return subtract_floor(ledger->config.heap_bytes[heap] + bytes, taken);
}

/* What a heap may ask of the driver if the device heap, and the heap itself, first give back so
 * much. */
static uint64_t room_after(const struct ledger *ledger, enum heap_kind heap, uint64_t device_bytes,
                           uint64_t own_bytes)
{
    uint64_t on_device = subtract_floor(driver_free(ledger) + device_bytes, kept_free(ledger));
    uint64_t in_budget = in_budget_after(ledger, heap, own_bytes);
    if (heap == HEAP_DEVICE || heap == HEAP_MANAGED)
        return min_u64(on_device, in_budget);
    return in_budget;
}

uint64_t ledger_room(const struct ledger *ledger, enum heap_kind heap)
{
    return room_after(ledger, heap, 0, 0);
}

/* The headroom is there for other processes to use, so their use of it does not break a promise. */
uint64_t ledger_room_under(const struct ledger *ledger, const struct reservation *reservation)
{
    uint64_t room = min_u64(reservation->undrawn_bytes,
                            subtract_floor(driver_free(ledger), ledger->config.slack_bytes));
    uint64_t left = reservation->undrawn_bytes - reservation->guessable_bytes +
                    ledger->guessable_bytes - drawn_by_others(ledger);
    /* A guest has no shared pool to turn to, and without a report the growth may be another's. */
    if (reservation->guest_id && reservation->guess_limit_bytes == UINT64_MAX)
        left += subtract_floor(driver_free(ledger), kept_free(ledger));
    room = min_u64(room, left);
    if (!reservation->was_measured)
        return room;
    /* What it has once reported as drawn may since have been promised to another. */
    uint64_t others = ledger->config.slack_bytes + subtract_floor(promised(ledger), room);
    return min_u64(room, subtract_floor(driver_free(ledger), others));
}

bool ledger_is_overdrawn(const struct ledger *ledger, const struct reservation *reservation)
{
    uint64_t guess = min_u64(unreported_growth(ledger), reservation->guess_limit_bytes);
    return reservation->credited_bytes + guess > reservation->unbacked_bytes;
}

/* Outer memory that the driver is about to get back, and that is promised to nobody. A pool with a
 * live or unusable block is left out, since that keeps whole extents. */
static uint64_t leaving_bytes(const struct ledger *ledger, enum heap_kind heap)
{
    uint64_t bytes = 0, seen = 0;
    for (const struct dedicated *dedicated = STAILQ_FIRST(&ledger->dropped);
         dedicated && seen++ < MAX_RETURNING; dedicated = STAILQ_NEXT(dedicated, in_dropped))
        if (dedicated->heap == heap && dedicated->is_counted &&
            !(dedicated->reservation && dedicated->reservation->lease))
            bytes += dedicated->offsets->size;
    for (const struct reservation *ended = LIST_FIRST(&ledger->closing);
         ended && heap == HEAP_DEVICE && seen++ < MAX_RETURNING;
         ended = LIST_NEXT(ended, in_closing))
        if (ended->active_bytes == 0 && ended->pool.unusable_bytes == 0)
            bytes += ended->pool.reserved_bytes;
    return bytes;
}

/* What is or would be free of one heap. */
struct free_memory {
    uint64_t leaving_bytes; /* Outer memory that goes back to the driver. */
    uint64_t cache_bytes;   /* That, and what is free in the shared pool. */
};

static const struct eviction_gain no_gain;

static struct free_memory free_memory_of(const struct ledger *ledger, enum heap_kind kind,
                                         const struct eviction_gain *gain)
{
    const struct heap *heap = &ledger->heaps[kind];
    uint64_t leaving = leaving_bytes(ledger, kind) + gain->dedicated_bytes[kind];
    if (kind == HEAP_DEVICE)
        leaving += eviction_gain_stranded_bytes(gain, NULL);
    uint64_t staying = heap->usage.active_bytes - heap->outer_active_bytes -
                       gain->shared_pool_bytes[kind] + heap->pool.unusable_bytes;
    INVARIANT(staying <= heap->pool.reserved_bytes);
    return (struct free_memory){leaving, heap->pool.reserved_bytes - staying + leaving};
}

static uint64_t available_bytes(const struct ledger *ledger, enum heap_kind heap,
                                struct free_memory device, struct free_memory own)
{
    if (heap == HEAP_DEVICE)
        return min_u64(subtract_floor(driver_free(ledger) + device.cache_bytes,
                                      ledger->config.headroom_bytes + promised(ledger)),
                       in_budget_after(ledger, heap, device.cache_bytes));
    return room_after(ledger, heap, device.cache_bytes, 0) + own.cache_bytes;
}

uint64_t ledger_available(const struct ledger *ledger, enum heap_kind heap)
{
    return available_bytes(ledger, heap, free_memory_of(ledger, HEAP_DEVICE, &no_gain),
                           free_memory_of(ledger, heap, &no_gain));
}

static struct offer offer_of(struct ledger *ledger, enum heap_kind heap,
                             const struct eviction_gain *gain)
{
    struct interval returning[MAX_RETURNING];
    size_t count = 0, seen = 0;
    for (struct allocation *retired = STAILQ_FIRST(&ledger->retired);
         retired && seen++ < MAX_RETURNING; retired = STAILQ_NEXT(retired, in_retired))
        if (retired->spec.heap == heap && !is_outer(retired))
            returning[count++] =
                (struct interval){retired->block.start, retired->block.start + retired->block.size};
    struct offer offer = eviction_gain_offer(gain, &ledger->heaps[heap].pool, returning, count);
    /* Each of the cache's pages is a whole extent, which could move or go. */
    if (heap == HEAP_DEVICE)
        offer.spare_bytes += ledger->activity.cache_reserved_bytes;
    return offer;
}

/* Not for the managed heap, which has no use for it. */
static uint64_t whole_bytes(const struct ledger *ledger, enum heap_kind heap, uint64_t returned)
{
    return round_down(room_after(ledger, heap, returned, returned), ledger->config.granule_bytes);
}

uint64_t ledger_whole_bytes(struct ledger *ledger, enum heap_kind heap)
{
    return whole_bytes(ledger, heap,
                       offer_of(ledger, heap, &no_gain).spare_bytes + leaving_bytes(ledger, heap));
}

uint64_t ledger_ready_whole_bytes(struct ledger *ledger, enum heap_kind heap)
{
    return whole_bytes(ledger, heap, pool_offer(&ledger->heaps[heap].pool, NULL, 0).spare_bytes);
}

uint64_t ledger_lacking_bytes(const struct ledger *ledger, enum heap_kind heap, uint64_t bytes)
{
    uint64_t lacking = subtract_floor(bytes, ledger_room(ledger, heap));
    if (heap == HEAP_DEVICE && bytes + promised(ledger) + ledger->activity.cache_reserved_bytes > 0)
        lacking = max_u64(lacking, subtract_floor(bytes + kept_free(ledger), driver_free(ledger)));
    return lacking;
}

uint64_t ledger_cache_to_yield(struct ledger *ledger, uint64_t bytes)
{
    if (ledger->activity.cache_reserved_bytes == 0)
        return 0;
    return subtract_floor(ledger_lacking_bytes(ledger, HEAP_DEVICE, bytes),
                          pool_offer(&ledger->heaps[HEAP_DEVICE].pool, NULL, 0).spare_bytes);
}

gpupool_error *ledger_plan_room(struct ledger *ledger, enum heap_kind heap, uint64_t bytes,
                                struct plan *out)
{
    return plan_release(&ledger->heaps[heap].pool, ledger_lacking_bytes(ledger, heap, bytes), out);
}

static struct heap_counters read_heap(const struct heap *heap, uint64_t total_bytes)
{
    INVARIANT(heap->usage.active_bytes <= heap_reserved_bytes(heap));
    return (struct heap_counters){
        .total_bytes = total_bytes,
        .active_bytes = heap->usage.active_bytes,
        .requested_bytes = heap->usage.requested_bytes,
        .reserved_bytes = heap_reserved_bytes(heap),
        .cached_bytes = heap_reserved_bytes(heap) - heap->usage.active_bytes,
        .peak_active_bytes = heap->peak_active_bytes,
        .peak_reserved_bytes = heap->peak_reserved_bytes,
        .num_allocs = heap->pool_hits + heap->pool_misses,
        .num_frees = heap->pool_hits + heap->pool_misses - heap->usage.count,
        .num_oom = heap->num_oom,
        .extents_created = heap->extents_created,
        .pool_hits = heap->pool_hits,
        .pool_misses = heap->pool_misses,
        .orphaned_bytes = heap->orphaned_bytes,
    };
}

/* Returns what could be reserved. */
static uint64_t read_offers(struct ledger *ledger, struct heap_counters heaps[HEAP_COUNT])
{
    const struct eviction_gain *gain = ledger_eviction_gain(ledger);
    struct free_memory device = free_memory_of(ledger, HEAP_DEVICE, gain);
    struct offer device_offer = offer_of(ledger, HEAP_DEVICE, gain);
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        if (!ledger->config.heap_bytes[kind])
            continue;
        struct free_memory own = device;
        struct offer offer = device_offer;
        uint64_t from_device = device.leaving_bytes;
        if (kind != HEAP_DEVICE) {
            own = free_memory_of(ledger, kind, gain);
            offer = offer_of(ledger, kind, gain);
            from_device += device_offer.spare_bytes;
        }
        heaps[kind].available_bytes = available_bytes(ledger, kind, device, own);
        uint64_t largest_bytes =
            pool_largest_block(&ledger->heaps[kind].pool, offer,
                               room_after(ledger, kind, from_device, own.leaving_bytes));
        /* A hole is not on offer while other processes have taken what is promised. */
        heaps[kind].largest_block_bytes = min_u64(largest_bytes, heaps[kind].available_bytes);
        if (ledger->config.can_map[kind])
            heaps[kind].largest_mappable_bytes =
                whole_bytes(ledger, kind, offer.spare_bytes + own.leaving_bytes);
    }
    return whole_bytes(ledger, HEAP_DEVICE, device_offer.spare_bytes + device.leaving_bytes);
}

void ledger_read_counters(struct ledger *ledger, struct counters *out)
{
    *out = (struct counters){.device_free_bytes = driver_free(ledger),
                             .device_total_bytes = ledger->config.device_bytes};
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++)
        out->heaps[kind] = read_heap(&ledger->heaps[kind], ledger->config.heap_bytes[kind]);
    uint64_t reservable_bytes = 0;
    if (!ledger->failure[0])
        reservable_bytes = read_offers(ledger, out->heaps);
#define FROM_DEVICE_HEAP(name, ...) out->name = out->heaps[HEAP_DEVICE].name;
#define FROM_ACTIVITY(name, ...) out->name = ledger->activity.name;
    POOL_COUNTERS(FROM_DEVICE_HEAP)
    ACTIVITY_COUNTERS(FROM_ACTIVITY)
    out->promised_bytes = promised(ledger);
    out->reservable_bytes = reservable_bytes;
    out->unheld_bytes = ledger->heaps[HEAP_DEVICE].unheld_bytes;
    out->evictable_bytes = ledger_eviction_gain(ledger)->bytes[HEAP_DEVICE];
}

void ledger_reset_peaks(struct ledger *ledger)
{
    for (struct heap *heap = ledger->heaps; heap < ledger->heaps + HEAP_COUNT; heap++) {
        heap->peak_active_bytes = heap->usage.active_bytes;
        heap->peak_reserved_bytes = heap_reserved_bytes(heap);
    }
}
