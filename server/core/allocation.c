/* An allocation from its commit to its end, and the ways to find one. */
#include <stdlib.h>

#include "server/core/trees.h"

uint64_t spec_active_bytes(const struct allocation_spec *spec, uint64_t granule_bytes)
{
    return spec->is_wrapped
               ? 0
               : round_up(spec->size_bytes, spec->is_mappable ? granule_bytes : BLOCK_UNIT_BYTES);
}

static void count_in_books(struct books *books, struct share *share,
                           const struct allocation *allocation, bool is_added)
{
    uint64_t sign = is_added ? 1 : UINT64_MAX;
    if (allocation->spec.is_wrapped) {
        books->activity.wrapped_allocs += sign;
        books->activity.wrapped_bytes += sign * allocation->spec.size_bytes;
        share->wrapped_bytes += sign * allocation->spec.size_bytes;
        return;
    }
    struct heap *heap = heap_of(books, allocation);
    struct reservation *source = allocation->reservation;
    uint64_t bytes = sign * allocation->block.size;
    (is_added ? usage_add : usage_subtract)(&heap->usage, usage_of(allocation));
    heap->outer_active_bytes += is_outer(allocation) ? bytes : 0;
    if (source)
        source->active_bytes += bytes;
    if (!source || !source->lease)
        share->used_bytes += bytes;
}

void allocation_admit(struct books *books, struct share *share, struct allocation *allocation)
{
    free(allocation->span);
    do
        allocation->id = books_random_id(books);
    while (RB_INSERT(allocations_by_id, &share->allocations, allocation));
    count_in_books(books, share, allocation, true);
    if (allocation->spec.is_wrapped)
        return;

    struct heap *heap = heap_of(books, allocation);
    RB_INSERT(allocations_by_offset, &heap->allocations, allocation);
    heap->peak_active_bytes = max_u64(heap->peak_active_bytes, heap->usage.active_bytes);
    *(allocation->was_miss ? &heap->pool_misses : &heap->pool_hits) += 1;
}

void allocation_discharge(struct books *books, struct share *share, struct allocation *allocation)
{
    count_in_books(books, share, allocation, false);
    share->tenant->allocations -= 1;
}

/* Takes the span, which a slab does not need. */
static void give_back(struct books *books, struct slab *slab, struct pool *pool,
                      struct reservation *source, struct span *span)
{
    if (slab) {
        slab_drop(books, slab);
        free(span);
    } else {
        pool_give(pool, span, books->now);
    }
    if (source)
        reservation_review(books, source);
}

void allocation_unplace(struct books *books, struct allocation *item)
{
    give_back(books, item->slab, pool_of(books, item), item->reservation, item->span);
    item->span = NULL;
    item->slab = NULL;
    item->reservation = NULL;
}

/* Its memory is clean. This must not fail, so the struct becomes the span. */
static void allocation_end(struct books *books, struct allocation *allocation)
{
    _Static_assert(sizeof(struct allocation) >= sizeof(struct span), "it has to fit");
    struct slab *slab = allocation->slab;
    struct pool *pool = pool_of(books, allocation);
    struct reservation *source = allocation->reservation;
    struct span span = {.start = allocation->block.start, .size = allocation->block.size};
    give_back(books, slab, pool, source, memcpy(allocation, &span, sizeof span));
}

void allocation_retire(struct books *books, struct share *share, struct allocation *allocation)
{
    RB_REMOVE(allocations_by_id, &share->allocations, allocation);
    if (!allocation->spec.is_wrapped)
        RB_REMOVE(allocations_by_offset, &heap_of(books, allocation)->allocations, allocation);
    if (allocation->lease) {
        RB_REMOVE(allocations_in_lease, &allocation->lease->allocations, allocation);
        lease_count_in(allocation->lease, allocation, false);
    }
    free(allocation->sharing);
    allocation->sharing = NULL;
    allocation->lease = NULL;

    if (allocation->dirty.count || allocation->pins) {
        STAILQ_INSERT_TAIL(&books->retired, allocation, in_retired);
        books->retired_count++;
    } else {
        allocation_end(books, allocation);
    }
}

void allocation_settle(struct books *books, bool is_clean)
{
    struct allocation *allocation = STAILQ_FIRST(&books->retired);
    STAILQ_REMOVE_HEAD(&books->retired, in_retired);
    books->retired_count--;
    if (is_clean || allocation->slab) {
        allocation_end(books, allocation);
    } else {
        pool_of(books, allocation)->spoiled_bytes += allocation->block.size;
        free(allocation);
    }
}

static struct allocation *find_plain(struct lease *lease, uint64_t id)
{
    return RB_FIND(allocations_in_lease, &lease->allocations, &(struct allocation){.id = id});
}

static struct hold *find_hold(struct lease *lease, uint64_t id)
{
    return RB_FIND(holds_in_lease, &lease->holds, &(struct hold){.allocation_id = id});
}

void allocation_let_go(struct books *books, struct lease *lease, uint64_t id)
{
    struct allocation *plain = find_plain(lease, id);
    struct hold *hold = plain ? NULL : find_hold(lease, id);
    if (plain) {
        allocation_discharge(books, lease->share, plain);
        allocation_retire(books, lease->share, plain);
    } else if (hold) {
        hold_drop(books, hold);
    }
}

struct allocation *allocation_find(struct lease *lease, uint64_t id)
{
    struct allocation *plain = find_plain(lease, id);
    struct hold *hold = plain ? NULL : find_hold(lease, id);
    return hold ? hold->allocation : plain;
}

static struct allocation *earlier(struct allocation *a, struct allocation *b)
{
    return !a || (b && b->id < a->id) ? b : a;
}

struct allocation *allocation_after_in(struct lease *lease, uint64_t id)
{
    uint64_t next = add_ceiling(id, 1);
    struct hold *hold =
        RB_NFIND(holds_in_lease, &lease->holds, &(struct hold){.allocation_id = next});
    return earlier(
        RB_NFIND(allocations_in_lease, &lease->allocations, &(struct allocation){.id = next}),
        hold ? hold->allocation : NULL);
}

struct allocation *allocation_after(struct books *books, const struct tenant *viewer, uint64_t id)
{
    struct allocation key = {.id = add_ceiling(id, 1)}, *first = NULL;
    struct share *share;
    SLIST_FOREACH(share, &books->shares, in_books)
    if (viewer_sees(viewer, share->tenant))
        first = earlier(first, RB_NFIND(allocations_by_id, &share->allocations, &key));
    return first;
}

struct allocation *allocation_from(struct heap *heap, uint64_t offset)
{
    struct allocation key = {.block.start = offset};
    return RB_NFIND(allocations_by_offset, &heap->allocations, &key);
}

uint64_t allocation_address(struct books *books, const struct allocation *allocation)
{
    return allocation->slab ? allocation->slab->address
                            : pool_of(books, allocation)->base + allocation->block.start;
}

gpupool_error *allocation_resolve(struct books *books, const struct range *range,
                                  struct allocation **out)
{
    struct lease *lease;
    TRY(lease_require(books, range->viewer, range->lease_id, &lease));
    struct allocation *allocation = allocation_find(lease, range->allocation_id);
    if (!allocation)
        return error_new(STATUS_NOT_FOUND, "lease %" PRIu64 " holds no allocation %" PRIu64,
                         range->lease_id, range->allocation_id);
    if (!range_fits(range->offset, range->size_bytes, allocation->spec.size_bytes))
        return error_new(STATUS_OUT_OF_RANGE,
                         "%" PRIu64 " bytes at offset %" PRIu64 " do not fit in allocation %" PRIu64
                         ", which has %" PRIu64 " bytes",
                         range->size_bytes, range->offset, allocation->id,
                         allocation->spec.size_bytes);
    if (range->is_target && allocation->sharing && allocation->sharing->is_sealed)
        return error_new(STATUS_SEALED, "allocation %" PRIu64 " is sealed, and so read-only",
                         allocation->id);
    *out = allocation;
    return NULL;
}
