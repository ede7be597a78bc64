/* How much can be had, and the counters. */
#include "server/core/trees.h"

/* How many blocks, slabs or pools on their way back a snapshot looks at. Leaving some out can only
 * understate what can be had, which keeps the promises. */
enum { MAX_RETURNING = 256 };

/* New managed memory is cleared by the GPU, so it is on the GPU from the start. */
static uint64_t reserved_on_device(const struct books *books)
{
    return heap_reserved_bytes(&books->heaps[HEAP_DEVICE]) +
           heap_reserved_bytes(&books->heaps[HEAP_MANAGED]);
}

void books_set_driver_free(struct books *books, uint64_t free_bytes)
{
    books->free_and_reserved_bytes = free_bytes + reserved_on_device(books);
    books->external_baseline_bytes =
        max_u64(books->external_baseline_bytes, books->free_and_reserved_bytes);
}

static uint64_t driver_free(const struct books *books)
{
    return subtract_floor(books->free_and_reserved_bytes, reserved_on_device(books));
}

/* What other processes have taken of the external reservations, as far as anyone can tell. */
static uint64_t drawn_by_others(const struct books *books)
{
    return min_u64(books->external_baseline_bytes - books->free_and_reserved_bytes,
                   books->undrawn_external_bytes);
}

static uint64_t promised(const struct books *books)
{
    return books->undrawn_bytes - drawn_by_others(books);
}

/* What the shared pools leave free in the driver. */
static uint64_t kept_free(const struct books *books)
{
    return max_u64(books->config.headroom_bytes, books->config.slack_bytes) + promised(books);
}

/* What a heap may ask of the driver if the device heap, and the heap itself, first give back so
 * much. */
static uint64_t room_after(const struct books *books, enum heap_kind heap, uint64_t device_bytes,
                           uint64_t own_bytes)
{
    uint64_t on_device = subtract_floor(driver_free(books) + device_bytes, kept_free(books));
    uint64_t in_budget = subtract_floor(books->config.heap_bytes[heap] + own_bytes,
                                        heap_reserved_bytes(&books->heaps[heap]));
    return heap == HEAP_DEVICE || heap == HEAP_MANAGED ? min_u64(on_device, in_budget) : in_budget;
}

uint64_t books_room(const struct books *books, enum heap_kind heap)
{
    return room_after(books, heap, 0, 0);
}

/* The headroom is there for other processes to use, so their use of it does not break a promise. */
uint64_t books_room_under(const struct books *books, const struct reservation *reservation)
{
    uint64_t room = min_u64(reservation->undrawn_bytes,
                            subtract_floor(driver_free(books), books->config.slack_bytes));
    return reservation->is_external
               ? min_u64(room, books->undrawn_external_bytes - drawn_by_others(books))
               : room;
}

/* Outer memory that the driver is about to get back, and that is promised to nobody. A pool with a
 * live or spoiled block is left out, since that keeps whole extents. */
static uint64_t leaving_bytes(const struct books *books, enum heap_kind heap)
{
    uint64_t bytes = 0, seen = 0;
    for (const struct slab *slab = STAILQ_FIRST(&books->dropped); slab && seen++ < MAX_RETURNING;
         slab = STAILQ_NEXT(slab, in_dropped))
        if (slab->heap == heap && slab->is_counted &&
            !(slab->reservation && slab->reservation->lease))
            bytes += slab->offsets->size;
    for (const struct reservation *ended = LIST_FIRST(&books->closing);
         ended && heap == HEAP_DEVICE && seen++ < MAX_RETURNING;
         ended = LIST_NEXT(ended, in_closing))
        if (ended->active_bytes == 0 && ended->pool.spoiled_bytes == 0)
            bytes += ended->pool.reserved_bytes;
    return bytes;
}

static uint64_t usable_cache(const struct books *books, enum heap_kind kind)
{
    const struct heap *heap = &books->heaps[kind];
    return heap->pool.reserved_bytes - (heap->usage.active_bytes - heap->outer_active_bytes) -
           heap->pool.spoiled_bytes + leaving_bytes(books, kind);
}

uint64_t books_available(const struct books *books, enum heap_kind heap)
{
    uint64_t device_cache = usable_cache(books, HEAP_DEVICE);
    if (heap == HEAP_DEVICE)
        return subtract_floor(driver_free(books) + device_cache,
                              books->config.headroom_bytes + promised(books));
    return room_after(books, heap, device_cache, 0) + usable_cache(books, heap);
}

static struct offer offer_of(struct books *books, enum heap_kind heap)
{
    struct interval returning[MAX_RETURNING];
    size_t count = 0, seen = 0;
    for (struct allocation *retired = STAILQ_FIRST(&books->retired);
         retired && seen++ < MAX_RETURNING; retired = STAILQ_NEXT(retired, in_retired))
        if (retired->spec.heap == heap && !is_outer(retired))
            returning[count++] =
                (struct interval){retired->block.start, retired->block.start + retired->block.size};
    return pool_offer(&books->heaps[heap].pool, returning, count);
}

/* Not for the managed heap, which has no use for it. */
static uint64_t whole_bytes(const struct books *books, enum heap_kind heap, struct offer offer)
{
    uint64_t returned = offer.spare_bytes + leaving_bytes(books, heap);
    return round_down(room_after(books, heap, returned, returned), books->config.granule_bytes);
}

uint64_t books_whole_bytes(struct books *books, enum heap_kind heap)
{
    return whole_bytes(books, heap, offer_of(books, heap));
}

gpupool_error *books_plan_room(struct books *books, enum heap_kind heap, uint64_t bytes,
                               struct plan *out)
{
    uint64_t lacking = subtract_floor(bytes, books_room(books, heap));
    if (heap == HEAP_DEVICE && bytes + promised(books) > 0)
        lacking = max_u64(lacking, subtract_floor(bytes + kept_free(books), driver_free(books)));
    return plan_release(&books->heaps[heap].pool, lacking, out);
}

static struct heap_counters read_heap(const struct heap *heap, uint64_t total_bytes)
{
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

static void read_offers(struct books *books, enum heap_kind kind, struct offer device_offer,
                        struct heap_counters *out)
{
    bool is_device = kind == HEAP_DEVICE;
    struct offer offer = is_device ? device_offer : offer_of(books, kind);
    uint64_t from_device =
        leaving_bytes(books, HEAP_DEVICE) + (is_device ? 0 : device_offer.spare_bytes);
    out->available_bytes = books_available(books, kind);
    out->largest_block_bytes =
        pool_largest_block(&books->heaps[kind].pool, offer,
                           room_after(books, kind, from_device, leaving_bytes(books, kind)));
    out->largest_mappable_bytes = books->config.can_map[kind] ? whole_bytes(books, kind, offer) : 0;
}

void books_read_counters(struct books *books, struct counters *out)
{
    struct offer device_offer = offer_of(books, HEAP_DEVICE);
    *out = (struct counters){.device_free_bytes = driver_free(books),
                             .device_total_bytes = books->config.heap_bytes[HEAP_DEVICE]};
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        out->heaps[kind] = read_heap(&books->heaps[kind], books->config.heap_bytes[kind]);
        if (!books->failure[0] && books->config.heap_bytes[kind])
            read_offers(books, kind, device_offer, &out->heaps[kind]);
    }
#define FROM_DEVICE_HEAP(name, ...) out->name = out->heaps[HEAP_DEVICE].name;
#define FROM_ACTIVITY(name, ...) out->name = books->activity.name;
    POOL_COUNTERS(FROM_DEVICE_HEAP)
    ACTIVITY_COUNTERS(FROM_ACTIVITY)
    out->promised_bytes = promised(books);
    out->reservable_bytes = books->failure[0] ? 0 : whole_bytes(books, HEAP_DEVICE, device_offer);
}

void books_reset_peaks(struct books *books)
{
    for (struct heap *heap = books->heaps; heap < books->heaps + HEAP_COUNT; heap++) {
        heap->peak_active_bytes = heap->usage.active_bytes;
        heap->peak_reserved_bytes = heap_reserved_bytes(heap);
    }
}
