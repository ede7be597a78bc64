/* The recount of the books that tests and checking builds run. */
#include <stdlib.h>
#include <string.h>

#include "server/core/trees.h"

struct recount {
    struct books *books;
    struct ranges blocks[HEAP_COUNT]; /* Copies, to find overlaps. */
    const char *fault;
};

static void expect(struct recount *recount, bool holds, const char *otherwise)
{
    if (!holds && !recount->fault)
        recount->fault = otherwise;
}

static bool overlaps(struct ranges *set, const struct span *block)
{
    struct span *last = ranges_last_before(set, span_end(block));
    return last && span_end(last) > block->start;
}

static void count_block(struct recount *recount, const struct allocation *allocation)
{
    const struct span *block = allocation->block;
    struct arena *arena = pool_arena_at(&heap_of(recount->books, allocation)->pool, block->start);
    struct ranges *blocks = &recount->blocks[allocation->spec.heap];
    expect(recount, block->size == round_up(allocation->spec.size_bytes, BLOCK_UNIT_BYTES),
           "a block has the wrong size");
    expect(recount, block->start % allocation->spec.alignment == 0, "a block is misaligned");
    expect(recount, !overlaps(&arena->ready, block), "a block overlaps free memory");
    expect(recount, !overlaps(&arena->unbacked, block), "a block is not backed");
    expect(recount, !overlaps(blocks, block), "two blocks overlap");
    struct span *copy = recount->fault ? NULL : span_new(block->start, block->size);
    expect(recount, copy != NULL, "there is no host memory for the check");
    if (copy)
        ranges_give(blocks, copy);
}

/* Adds what the lease holds to each heap's total. */
static void count_lease(struct recount *recount, struct lease *lease,
                        struct usage totals[HEAP_COUNT])
{
    struct books *books = recount->books;
    struct usage usage[HEAP_COUNT] = {{0}};
    struct allocation *allocation;
    RB_FOREACH (allocation, allocations_in_lease, &lease->allocations) {
        expect(recount, allocation->lease == lease, "an allocation names the wrong lease");
        expect(recount,
               RB_FIND(allocations_by_id, &books->allocations, allocation) == allocation &&
                   allocation_from(heap_of(books, allocation), allocation->block->start) ==
                       allocation,
               "an allocation is missing from the device's lists");
        usage_add(&usage[allocation->spec.heap], usage_of(allocation));
        count_block(recount, allocation);
    }
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        struct holding *holding = &lease->holdings[i];
        expect(recount, memcmp(&usage[i], &holding->usage, sizeof *usage) == 0,
               "a lease's totals differ from its allocations");
        expect(recount,
               (RB_FIND(holdings, &books->heaps[i].ranking, holding) == holding) ==
                   (usage[i].count && !lease->ended),
               "the ranking of holders is wrong");
        usage_add(&totals[i], usage[i]);
    }
}

static void check_heap(struct recount *recount, enum heap_kind kind, const struct usage *live)
{
    struct heap *heap = &recount->books->heaps[kind];
    const char *fault = pool_check(&heap->pool);
    expect(recount, !fault, fault);
    expect(recount, memcmp(live, &heap->usage, sizeof *live) == 0,
           "a heap's totals differ from its leases'");
    expect(recount,
           recount->blocks[kind].total_bytes + heap->pool.spoiled_bytes == heap->pool.out_bytes,
           "memory is out of the pool that nobody holds");
    expect(recount, heap->pool.reserved_bytes <= recount->books->config.heap_bytes[kind],
           "a heap is over its budget");
    expect(recount,
           live->active_bytes <= heap->peak_active_bytes &&
               heap->pool.reserved_bytes <= heap->peak_reserved_bytes,
           "a peak is below the present");
    ranges_clear(&recount->blocks[kind]);
}

const char *books_check(struct books *books)
{
    struct recount recount = {.books = books};
    struct usage live[HEAP_COUNT] = {{0}}, ended[HEAP_COUNT] = {{0}};
    uint64_t leases = 0, listed = 0, retired = 0, unreclaimed = 0;
    struct lease *lease;
    struct allocation *allocation;

    RB_FOREACH (lease, leases_by_id, &books->leases) {
        expect(&recount, !lease->ended && lease->deadline > books->now, "an ended lease is live");
        expect(&recount, RB_FIND(leases_by_deadline, &books->deadlines, lease) == lease,
               "a lease has no deadline");
        count_lease(&recount, lease, live);
        leases++;
    }
    STAILQ_FOREACH (lease, &books->ended, in_ended)
        count_lease(&recount, lease, ended);
    STAILQ_FOREACH (allocation, &books->retired, in_retired) {
        count_block(&recount, allocation);
        retired++;
    }
    RB_FOREACH (allocation, allocations_by_id, &books->allocations)
        listed++;
    for (enum heap_kind kind = 0; kind < HEAP_COUNT; kind++) {
        check_heap(&recount, kind, &live[kind]);
        listed -= live[kind].count + ended[kind].count;
        unreclaimed += ended[kind].count;
    }
    expect(&recount, listed == 0, "an allocation has no lease");
    expect(&recount,
           unreclaimed == books->unreclaimed_count && retired == books->retired_count &&
               leases == books->activity.live_leases,
           "a list differs from its count");
    return recount.fault;
}
