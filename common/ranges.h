/* A set of free address ranges with exact best fit. Neighbours merge.
 *
 * Taking a range hands over a span, and giving it back consumes that span, to this set or another.
 * So taking may need host memory, and giving back never fails. */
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
struct ranges {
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

void ranges_clear(struct ranges *set);

/* The span must not overlap the set. */
void ranges_give(struct ranges *set, struct span *span);

/* Takes part of `hole`, a member of the set. NULL without host memory, and then nothing changed. */
struct span *ranges_take(struct ranges *set, struct span *hole, uint64_t start, uint64_t size);

/* The smallest member that holds `size` bytes at a multiple of `alignment`, the lowest among
 * equals. NULL if there is none. Behind many that are misaligned, it may miss one that only just
 * fits. */
struct span *ranges_best_fit(struct ranges *set, uint64_t size, uint64_t alignment);

/* The member that contains the address, or NULL. */
struct span *ranges_find(const struct ranges *set, uint64_t address);

/* The last member that starts below the address, or NULL. */
struct span *ranges_last_before(const struct ranges *set, uint64_t address);

/* Walks, by address and by size. Each ends with NULL. */
struct span *ranges_first(struct ranges *set);
struct span *ranges_next(struct span *member);
struct span *ranges_largest(struct ranges *set);
struct span *ranges_next_smaller(struct ranges *set, struct span *member);

/* Whether the members are sorted, merged, and agree with the total. */
bool ranges_are_sound(struct ranges *set);
