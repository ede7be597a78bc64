/* The recount of the books that tests and checking builds run. */
#include <stdlib.h>
#include <string.h>

#include "server/core/trees.h"

/* What the allocations themselves say of one heap. */
struct heap_count {
    struct ranges blocks; /* Copies, by offset, to find overlaps. */
    struct usage live;
    uint64_t outer_active_bytes, orphaned_bytes, slab_bytes, pooled_bytes;
};

struct recount {
    struct books *books;
    struct heap_count heaps[HEAP_COUNT];
    uint64_t drawing_bytes, drawing_slab_bytes; /* Under any reservation. */
    uint64_t unreclaimed, leases, names, mappings, wrapped_bytes, wrapped_count;
    const char *fault;
};

static void expect(struct recount *recount, bool holds, const char *otherwise)
{
    if (!holds && !recount->fault)
        recount->fault = otherwise;
}

static bool overlaps(struct ranges *set, uint64_t start, uint64_t size)
{
    struct span *last = ranges_last_before(set, start + size);
    return last && span_end(last) > start;
}

static void count_slab(struct recount *recount, const struct slab *slab)
{
    expect(recount, slab->is_counted != slab->is_wrapped, "a slab is counted wrongly");
    recount->heaps[slab->heap].slab_bytes += slab->is_counted ? slab->offsets->size : 0;
    recount->drawing_slab_bytes += slab->reservation ? slab->offsets->size : 0;
}

static void count_block(struct recount *recount, const struct allocation *allocation)
{
    const struct span *block =
        &(struct span){.start = allocation->block.start, .size = allocation->block.size};
    struct heap_count *heap = &recount->heaps[allocation->spec.heap];
    expect(recount,
           usage_of(allocation).active_bytes ==
               spec_active_bytes(&allocation->spec, recount->books->config.granule_bytes),
           "a block has the wrong size");
    if (allocation->slab) {
        count_slab(recount, allocation->slab);
    } else {
        struct arena *arena = pool_arena_at(pool_of(recount->books, allocation), block->start);
        expect(recount, block->start % allocation->spec.alignment == 0, "a block is misaligned");
        expect(recount, !overlaps(&arena->ready, block->start, block->size),
               "a block overlaps free memory");
        expect(recount, !overlaps(&arena->unbacked, block->start, block->size),
               "a block is not backed");
        heap->pooled_bytes += block->size;
    }
    expect(recount, !overlaps(&heap->blocks, allocation_offset(allocation), block->size),
           "two blocks overlap");
    struct span *copy =
        recount->fault ? NULL : span_new(allocation_offset(allocation), block->size);
    expect(recount, copy != NULL, "there is no host memory for the check");
    if (copy)
        ranges_give(&heap->blocks, copy);
}

static void check_sharing(struct recount *recount, const struct allocation *allocation)
{
    const struct sharing *sharing = allocation->sharing;
    uint64_t holds = 0, mappings = 0;
    const struct hold *hold;
    const struct mapping *mapping;
    LIST_FOREACH (hold, &sharing->holds, in_sharing) {
        expect(recount,
               hold->lease->share == sharing->share && !hold->lease->ended &&
                   allocation_find(hold->lease, allocation->id) == allocation &&
                   family_has_hold(head_of(hold->lease), allocation->id),
               "a hold is not a live lease's of the same tenant");
        holds++;
    }
    LIST_FOREACH (mapping, &sharing->mappings, in_sharing)
        mappings++;
    expect(recount, holds == sharing->hold_count && mappings == sharing->mapping_count,
           "a shared allocation miscounts its holders");
    expect(recount,
           sharing->is_orphaned == (!holds && !sharing->name) &&
               (!sharing->is_orphaned || mappings),
           "an allocation is wrongly orphaned, or held by nothing");
    expect(recount, !sharing->name || sharing->is_sealed, "a name's allocation is not sealed");
    recount->mappings += mappings;
    recount->heaps[allocation->spec.heap].orphaned_bytes +=
        sharing->is_orphaned ? allocation->block.size : 0;
}

/* Returns what it adds to its tenant's used bytes. */
static uint64_t count_allocation(struct recount *recount, struct share *share,
                                 struct allocation *allocation)
{
    struct heap_count *heap = &recount->heaps[allocation->spec.heap];
    uint64_t bytes = usage_of(allocation).active_bytes;
    count_block(recount, allocation);
    expect(recount, allocation_share(allocation) == share,
           "an allocation is in another tenant's share");
    if (allocation->sharing)
        check_sharing(recount, allocation);
    else
        expect(recount, allocation_find(allocation->lease, allocation->id) == allocation,
               "an allocation has no lease");
    if (allocation->spec.is_wrapped) {
        recount->wrapped_bytes += allocation->spec.size_bytes;
        recount->wrapped_count++;
        return 0;
    }
    expect(recount,
           allocation_from(heap_of(recount->books, allocation), allocation_offset(allocation)) ==
               allocation,
           "an allocation is missing from the layout");
    if (!allocation_is_live(allocation)) {
        recount->unreclaimed++;
        return 0;
    }
    usage_add(&heap->live, usage_of(allocation));
    heap->outer_active_bytes += is_outer(allocation) ? bytes : 0;
    recount->drawing_bytes += allocation->reservation ? bytes : 0;
    return allocation->reservation && allocation->reservation->lease ? 0 : bytes;
}

static uint64_t plain_bytes(struct lease *lease)
{
    uint64_t bytes = 0;
    struct allocation *allocation;
    RB_FOREACH (allocation, allocations_in_lease, &lease->allocations)
        bytes += usage_of(allocation).active_bytes;
    return bytes;
}

static uint64_t family_bytes(struct lease *head)
{
    uint64_t bytes = plain_bytes(head), last_id = 0;
    struct lease *child;
    struct hold *hold;
    LIST_FOREACH (child, &head->children, in_parent)
        bytes += plain_bytes(child);
    RB_FOREACH (hold, holds_in_family, &head->family_holds) {
        bytes += hold->allocation_id == last_id ? 0 : usage_of(hold->allocation).active_bytes;
        last_id = hold->allocation_id;
    }
    return bytes;
}

static void check_lease(struct recount *recount, struct lease *lease)
{
    struct books *books = recount->books;
    struct usage usage[HEAP_COUNT] = {{0}};
    uint64_t drawing = 0,
             held = lease->parent ? lease_usage(lease).active_bytes : family_bytes(lease);
    expect(recount, !lease->ended && lease->deadline > books->now, "an ended lease is live");
    expect(recount,
           RB_FIND(leases_by_deadline, &books->deadlines, lease) == lease &&
               lease_find(books, ANYONE, lease->id) == lease,
           "a lease is missing from the device's lists");
    for (struct allocation *at = allocation_after_in(lease, 0); at;
         at = allocation_after_in(lease, at->id)) {
        usage_add(&usage[at->spec.heap], usage_of(at));
        drawing += at->reservation && !at->sharing ? at->block.size : 0;
    }
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        struct holding *holding = &lease->holdings[i];
        expect(recount, memcmp(&usage[i], &holding->usage, sizeof *usage) == 0,
               "a lease's totals differ from its allocations");
        expect(recount,
               (RB_FIND(holdings, &lease->share->rankings[i], holding) == holding) ==
                   (usage[i].active_bytes > 0),
               "the ranking of holders is wrong");
    }
    expect(recount, drawing == lease->drawing_bytes && held == lease->held_bytes,
           "a lease miscounts what it draws, or its children");
    expect(recount, !lease->limit_bytes || held <= lease->limit_bytes, "a lease is over its limit");
}

static void check_name(struct recount *recount, struct name *name)
{
    uint64_t holds = 0;
    for (size_t i = 0; i < name->count; i++) {
        expect(recount, name->allocations[i]->sharing->name == name,
               "a name has lost an allocation");
        holds += name->allocations[i]->sharing->hold_count;
    }
    expect(recount, holds == name->hold_count, "a name miscounts its holders");
    expect(recount, name->is_lingering == (!name->writer && !name->is_kept && !holds),
           "a name lingers wrongly");
    expect(recount, !name->writer || !name->writer->ended, "a name's writer has ended");
    recount->names++;
}

static void check_share(struct recount *recount, struct share *share)
{
    uint64_t used = 0, leases = 0, wrapped_before = recount->wrapped_bytes;
    struct allocation *allocation;
    struct lease *lease;
    struct name *name;
    RB_FOREACH (allocation, allocations_by_id, &share->allocations)
        used += count_allocation(recount, share, allocation);
    RB_FOREACH (lease, leases_in_share, &share->leases) {
        check_lease(recount, lease);
        used += lease_reserve_bytes(lease);
        leases++;
    }
    RB_FOREACH (name, names_by_id, &share->names)
        check_name(recount, name);
    expect(recount,
           used == share->used_bytes && leases == share->live_leases &&
               recount->wrapped_bytes - wrapped_before == share->wrapped_bytes,
           "a tenant's totals differ from what it has");
    recount->leases += leases;
}

/* Takes the pool's blocks off the count, and returns what it holds. */
static uint64_t check_pool(struct recount *recount, struct pool *pool)
{
    const char *fault = pool_check(pool);
    expect(recount, !fault, fault);
    recount->heaps[pool->heap].pooled_bytes -= pool->out_bytes - pool->spoiled_bytes;
    return pool->reserved_bytes;
}

/* Returns what their pools hold. */
static uint64_t check_reservations(struct recount *recount)
{
    struct books *books = recount->books;
    uint64_t pooled = 0, active = 0, slabs = 0, undrawn = 0, undrawn_external = 0, externals = 0;
    struct reservation *own;
    RB_FOREACH (own, reservations, &books->reservations) {
        uint64_t drawn = reservation_drawn_bytes(own),
                 left = own->lease ? own->size_bytes - drawn : 0;
        expect(recount, own->active_bytes <= drawn && drawn <= own->size_bytes,
               "a reservation is overdrawn");
        expect(recount, own->lease || drawn || own->is_closing,
               "an ended reservation was forgotten");
        pooled += check_pool(recount, &own->pool);
        active += own->active_bytes;
        slabs += own->slab_bytes;
        undrawn += left;
        undrawn_external += own->is_external ? left : 0;
        externals += own->is_external && own->lease;
    }
    expect(recount, active == recount->drawing_bytes && slabs == recount->drawing_slab_bytes,
           "reservations miscount what draws on them");
    expect(recount,
           undrawn == books->undrawn_bytes && undrawn_external == books->undrawn_external_bytes &&
               externals == books->external_count,
           "what is promised differs from the reservations");
    return pooled;
}

static void check_heap(struct recount *recount, enum heap_kind kind)
{
    struct heap *heap = &recount->books->heaps[kind];
    struct heap_count *count = &recount->heaps[kind];
    uint64_t outer = count->slab_bytes + (kind == HEAP_DEVICE ? check_reservations(recount) : 0);
    uint64_t reserved = check_pool(recount, &heap->pool) + outer;
    expect(recount,
           memcmp(&count->live, &heap->usage, sizeof heap->usage) == 0 &&
               count->outer_active_bytes == heap->outer_active_bytes &&
               count->orphaned_bytes == heap->orphaned_bytes,
           "a heap's totals differ from its allocations");
    expect(recount, count->pooled_bytes == 0 && outer == heap->outer_reserved_bytes,
           "memory is out of the pools that nobody holds");
    expect(recount, reserved <= recount->books->config.heap_bytes[kind],
           "a heap is over its budget");
    expect(recount,
           count->live.active_bytes <= heap->peak_active_bytes &&
               reserved <= heap->peak_reserved_bytes,
           "a peak is below the present");
    ranges_clear(&count->blocks);
}

const char *books_check(struct books *books)
{
    struct recount recount = {.books = books};
    uint64_t retired = 0, dropped = 0, mappings = 0;
    struct share *share;
    const struct allocation *allocation;
    const struct slab *slab;
    const struct mapping *mapping;

    SLIST_FOREACH(share, &books->shares, in_books)
    check_share(&recount, share);
    STAILQ_FOREACH (allocation, &books->retired, in_retired) {
        count_block(&recount, allocation);
        retired++;
    }
    STAILQ_FOREACH (slab, &books->dropped, in_dropped) {
        count_slab(&recount, slab);
        dropped++;
    }
    LIST_FOREACH (mapping, &books->mappings, in_books)
        mappings++;
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++)
        check_heap(&recount, kind);

    expect(&recount,
           recount.unreclaimed == books->unreclaimed_count && retired == books->retired_count &&
               dropped == books->dropped_count && recount.leases == books->activity.live_leases &&
               recount.names == books->name_count && recount.mappings == mappings,
           "a list differs from its count");
    expect(&recount,
           recount.wrapped_bytes == books->activity.wrapped_bytes &&
               recount.wrapped_count == books->activity.wrapped_allocs,
           "wrapped memory is miscounted");
    return recount.fault;
}
