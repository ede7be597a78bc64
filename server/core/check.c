/* The recount of the books that tests and checking builds run. */
#include <stdlib.h>
#include <string.h>

#include "server/core/trees.h"

struct recount {
    struct books *books;
    struct ranges blocks; /* Copies, to find overlaps. */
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
    struct arena *arena = pool_arena_at(&recount->books->pool, block->start);
    expect(recount, block->size == round_up(allocation->size_bytes, BLOCK_UNIT_BYTES),
           "a block has the wrong size");
    expect(recount, block->start % allocation->alignment == 0, "a block is misaligned");
    expect(recount, !overlaps(&arena->ready, block), "a block overlaps free memory");
    expect(recount, !overlaps(&arena->unbacked, block), "a block is not backed");
    expect(recount, !overlaps(&recount->blocks, block), "two blocks overlap");
    struct span *copy = recount->fault ? NULL : span_new(block->start, block->size);
    expect(recount, copy != NULL, "there is no host memory for the check");
    if (copy)
        ranges_give(&recount->blocks, copy);
}

static struct usage count_lease(struct recount *recount, struct lease *lease)
{
    struct usage usage = {0};
    struct allocation *allocation;
    RB_FOREACH (allocation, allocations_in_lease, &lease->allocations) {
        expect(recount, allocation->lease == lease, "an allocation names the wrong lease");
        expect(recount,
               RB_FIND(allocations_by_id, &recount->books->allocations, allocation) == allocation,
               "an allocation is missing from the device's list");
        usage_add(&usage, usage_of(allocation));
        count_block(recount, allocation);
    }
    expect(recount, memcmp(&usage, &lease->usage, sizeof usage) == 0,
           "a lease's totals differ from its allocations");
    return usage;
}

const char *books_check(struct books *books, uint64_t lent_bytes)
{
    struct recount recount = {.books = books, .fault = pool_check(&books->pool)};
    struct usage live = {0}, unreclaimed = {0};
    uint64_t listed = 0, retired = 0;
    struct lease *lease;
    struct allocation *allocation;

    RB_FOREACH (lease, leases_by_id, &books->leases) {
        expect(&recount, !lease->ended && lease->deadline > books->now, "an ended lease is live");
        expect(&recount, RB_FIND(leases_by_deadline, &books->deadlines, lease) == lease,
               "a lease has no deadline");
        usage_add(&live, count_lease(&recount, lease));
    }
    STAILQ_FOREACH (lease, &books->ended, in_ended)
        usage_add(&unreclaimed, count_lease(&recount, lease));
    STAILQ_FOREACH (allocation, &books->retired, in_retired) {
        count_block(&recount, allocation);
        retired++;
    }
    RB_FOREACH (allocation, allocations_by_id, &books->allocations)
        listed++;

    expect(&recount, memcmp(&live, &books->usage, sizeof live) == 0,
           "the device's totals differ from its leases'");
    expect(&recount, listed == live.count + unreclaimed.count, "an allocation has no lease");
    expect(&recount,
           unreclaimed.count == books->unreclaimed_count && retired == books->retired_count,
           "a queue differs from its count");
    expect(&recount,
           recount.blocks.total_bytes + books->pool.spoiled_bytes + lent_bytes ==
               books->pool.out_bytes,
           "memory is out of the pool that nobody holds");
    expect(&recount,
           live.active_bytes <= books->peak_active_bytes &&
               books->pool.reserved_bytes <= books->peak_reserved_bytes,
           "a peak is below the present");
    ranges_clear(&recount.blocks);
    return recount.fault;
}
