#include "server/core/books.h"

#include "common/text.h"
#include "common/units.h"
#include "server/core/trees.h"

/* How many retired blocks a snapshot counts towards the largest block. Leaving some out can only
 * understate it, which keeps the promise. */
enum { MAX_RETURNING = 256 };

gpupool_error *books_init(struct books *books, const struct books_config *config)
{
    *books = (struct books){.config = *config};
    STAILQ_INIT(&books->ended);
    STAILQ_INIT(&books->retired);
    for (size_t i = 0; i < HEAP_COUNT; i++)
        TRY(pool_init(&books->heaps[i].pool, config->heap_bytes[i], config->granule_bytes));
    return NULL;
}

void books_destroy(struct books *books)
{
    for (struct lease *lease; (lease = RB_ROOT(&books->leases));)
        lease_end(books, lease);
    lease_reclaim(books, UINT64_MAX);
    while (books->retired_count)
        allocation_settle(books, false);
    events_clear(books);
    for (size_t i = 0; i < HEAP_COUNT; i++)
        pool_destroy(&books->heaps[i].pool);
}

void books_advance(struct books *books, uint64_t now, uint64_t wall_now)
{
    books->now = max_u64(books->now, now);
    books->wall_now = wall_now;
    for (struct lease *lease; (lease = RB_MIN(leases_by_deadline, &books->deadlines)) &&
                              lease->deadline <= books->now;) {
        books->activity.leases_expired++;
        lease_lose(books, lease,
                   error_new(STATUS_LEASE_LOST, "it was not renewed within its TTL of %s",
                             format_duration(lease->ttl).text));
    }
}

void books_fail(struct books *books, const char *reason)
{
    if (!books->failure[0])
        text_copy(books->failure, sizeof books->failure, reason);
    for (struct lease *lease; (lease = RB_ROOT(&books->leases));)
        lease_lose(books, lease, error_new(STATUS_DEVICE_FAILED, "its device failed: %s", reason));
}

gpupool_error *books_require_heap(const struct books *books, enum heap_kind heap)
{
    if (books->config.heap_bytes[heap] == 0)
        return error_new(STATUS_NO_SUCH_HEAP, "device %u has no %s heap",
                         books->config.device_index, heap_name(heap));
    return NULL;
}

/* New managed memory is cleared by the GPU, so it is on the GPU from the start. */
static uint64_t reserved_on_device(const struct books *books)
{
    return books->heaps[HEAP_DEVICE].pool.reserved_bytes +
           books->heaps[HEAP_MANAGED].pool.reserved_bytes;
}

void books_set_driver_free(struct books *books, uint64_t free_bytes)
{
    books->free_and_reserved_bytes = free_bytes + reserved_on_device(books);
}

static uint64_t driver_free(const struct books *books)
{
    return subtract_floor(books->free_and_reserved_bytes, reserved_on_device(books));
}

/* What a heap may ask of the driver if the device heap first gives back `returned_bytes`. */
static uint64_t room_after(const struct books *books, enum heap_kind heap, uint64_t returned_bytes)
{
    uint64_t on_device =
        subtract_floor(driver_free(books) + returned_bytes,
                       max_u64(books->config.headroom_bytes, books->config.slack_bytes));
    uint64_t in_budget =
        subtract_floor(books->config.heap_bytes[heap], books->heaps[heap].pool.reserved_bytes);
    return heap == HEAP_DEVICE || heap == HEAP_MANAGED ? min_u64(on_device, in_budget) : in_budget;
}

uint64_t books_room(const struct books *books, enum heap_kind heap)
{
    return room_after(books, heap, 0);
}

static uint64_t usable_cache(const struct heap *heap)
{
    return heap->pool.reserved_bytes - heap->usage.active_bytes - heap->pool.spoiled_bytes;
}

uint64_t books_available(const struct books *books, enum heap_kind heap)
{
    uint64_t device_cache = usable_cache(&books->heaps[HEAP_DEVICE]);
    if (heap == HEAP_DEVICE)
        return subtract_floor(driver_free(books) + device_cache, books->config.headroom_bytes);
    return room_after(books, heap, device_cache) + usable_cache(&books->heaps[heap]);
}

void books_commit_plan(struct books *books, struct plan *plan)
{
    struct heap *heap = &books->heaps[books_heap_of(books, plan)];
    plan_commit(plan, books->now);
    heap->peak_reserved_bytes = max_u64(heap->peak_reserved_bytes, heap->pool.reserved_bytes);
}

static struct offer offer_of(struct books *books, enum heap_kind heap)
{
    struct interval returning[MAX_RETURNING];
    size_t count = 0, seen = 0;
    for (struct allocation *retired = STAILQ_FIRST(&books->retired);
         retired && seen++ < MAX_RETURNING; retired = STAILQ_NEXT(retired, in_retired))
        if (retired->spec.heap == heap)
            returning[count++] = (struct interval){retired->block->start, span_end(retired->block)};
    return pool_offer(&books->heaps[heap].pool, returning, count);
}

static struct heap_counters read_heap(const struct heap *heap, uint64_t total_bytes)
{
    return (struct heap_counters){
        .total_bytes = total_bytes,
        .active_bytes = heap->usage.active_bytes,
        .requested_bytes = heap->usage.requested_bytes,
        .reserved_bytes = heap->pool.reserved_bytes,
        .cached_bytes = heap->pool.reserved_bytes - heap->usage.active_bytes,
        .peak_active_bytes = heap->peak_active_bytes,
        .peak_reserved_bytes = heap->peak_reserved_bytes,
        .num_allocs = heap->pool_hits + heap->pool_misses,
        .num_frees = heap->pool_hits + heap->pool_misses - heap->usage.count,
        .num_oom = heap->num_oom,
        .extents_created = heap->pool.extents_created,
        .pool_hits = heap->pool_hits,
        .pool_misses = heap->pool_misses,
    };
}

void books_read_counters(struct books *books, struct counters *out)
{
    struct offer device_offer = offer_of(books, HEAP_DEVICE);
    *out = (struct counters){.device_free_bytes = driver_free(books),
                             .device_total_bytes = books->config.heap_bytes[HEAP_DEVICE]};
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        struct heap *heap = &books->heaps[kind];
        out->heaps[kind] = read_heap(heap, books->config.heap_bytes[kind]);
        if (books->failure[0] || books->config.heap_bytes[kind] == 0)
            continue;
        bool is_device = kind == HEAP_DEVICE;
        out->heaps[kind].available_bytes = books_available(books, kind);
        out->heaps[kind].largest_block_bytes =
            pool_largest_block(&heap->pool, is_device ? device_offer : offer_of(books, kind),
                               room_after(books, kind, is_device ? 0 : device_offer.spare_bytes));
    }
#define FROM_DEVICE_HEAP(name, ...) out->name = out->heaps[HEAP_DEVICE].name;
#define FROM_ACTIVITY(name, ...) out->name = books->activity.name;
    POOL_COUNTERS(FROM_DEVICE_HEAP)
    ACTIVITY_COUNTERS(FROM_ACTIVITY)
}

void books_reset_peaks(struct books *books)
{
    for (struct heap *heap = books->heaps; heap < books->heaps + HEAP_COUNT; heap++) {
        heap->peak_active_bytes = heap->usage.active_bytes;
        heap->peak_reserved_bytes = heap->pool.reserved_bytes;
    }
}
