/* A set of free addresses, kept as spans, with exact best fit. Spans that touch are merged.
 *
 * Whoever takes addresses gets a span of their own, and later gives that span to this set or to
 * another. So taking may need host memory, and giving never fails. */
#pragma once

#include "common/base.h"
#include "common/tree.h"

struct span {
    uint64_t start, size;
    RB_ENTRY(span) by_start, by_size;
};

RB_HEAD(span_starts, span);
RB_HEAD(span_sizes, span);

/* Four for each power of two. */
enum { SIZE_CLASSES = 256 };

/* All zero is the empty set. */
struct span_set {
    struct span_starts by_start;
    /* A tree for each class keeps the fit exact and the trees shallow. */
    struct span_sizes by_size[SIZE_CLASSES];
    uint64_t filled[SIZE_CLASSES / 64]; /* A bit for each class that has members. */
    uint64_t total_bytes;
};

static inline uint64_t span_end(const struct span *span)
{
    return span->start + span->size;
}

/* NULL without host memory. A span that is in no set is freed with free(). */
struct span *span_new(uint64_t start, uint64_t size);

void span_set_clear(struct span_set *set);

/* The span must not overlap the set. */
void span_set_give(struct span_set *set, struct span *span);

/* Takes an interval out of `hole`, a member of the set. NULL without host memory, and then nothing
 * changed. */
struct span *span_set_take(struct span_set *set, struct span *hole, uint64_t start, uint64_t size);

/* The smallest member that holds `size` bytes at a multiple of `alignment`, the lowest among
 * equals. NULL if there is none. Behind many that are misaligned, it may miss one that only just
 * fits. */
struct span *span_set_best_fit(struct span_set *set, uint64_t size, uint64_t alignment);

/* Adds a member of another set, unless it is NULL or the copy has it already. False without host
 * memory. */
bool span_set_copy_member(struct span_set *copy, const struct span *member);

/* Adds the members that a series of best fits could look at, if each takes what it finds. Then they
 * find in the copy what they would in the set, however many other members that has. `sizes`
 * ascends, and has for each fit its `size`, and its `size + alignment - 1`. False without host
 * memory. */
bool span_set_copy_candidates(struct span_set *copy, struct span_set *set, const uint64_t *sizes,
                              size_t count);

/* The member that contains the address, or NULL. */
struct span *span_set_find(const struct span_set *set, uint64_t address);

/* The last member that starts below the address, or NULL. */
struct span *span_set_last_before(const struct span_set *set, uint64_t address);

/* Walks, by address and by size. Each ends with NULL. */
struct span *span_set_first(struct span_set *set);
struct span *span_set_next(struct span *member);
struct span *span_set_largest(struct span_set *set);
struct span *span_set_next_smaller(struct span_set *set, struct span *member);

/* Whether the members are sorted, merged, and agree with the total. */
bool span_set_is_sound(struct span_set *set);
