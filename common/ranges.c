#include "common/ranges.h"

#include <stdlib.h>

/* How many holes that are big enough but misaligned a search looks at before it skips to those
 * that must fit. It bounds the time that one request can hold a lock. */
enum { MAX_MISALIGNED_TRIES = 256 };

static int compare_starts(const struct span *a, const struct span *b)
{
    return compare_u64(a->start, b->start);
}

static int compare_sizes(const struct span *a, const struct span *b)
{
    return a->size != b->size ? compare_u64(a->size, b->size) : compare_starts(a, b);
}

TREE_DEFINE(span_starts, span, by_start, compare_starts)
TREE_DEFINE(span_sizes, span, by_size, compare_sizes)

struct span *span_new(uint64_t start, uint64_t size)
{
    struct span *span = malloc(sizeof *span);
    if (span) {
        span->start = start;
        span->size = size;
    }
    return span;
}

static void link_span(struct ranges *set, struct span *span)
{
    RB_INSERT(span_starts, &set->by_start, span);
    RB_INSERT(span_sizes, &set->by_size, span);
}

static void unlink_span(struct ranges *set, struct span *span)
{
    RB_REMOVE(span_starts, &set->by_start, span);
    RB_REMOVE(span_sizes, &set->by_size, span);
}

/* The member keeps its place among its neighbours, so only the tree of sizes changes. */
static void reshape(struct ranges *set, struct span *member, uint64_t start, uint64_t end)
{
    RB_REMOVE(span_sizes, &set->by_size, member);
    member->start = start;
    member->size = end - start;
    RB_INSERT(span_sizes, &set->by_size, member);
}

void ranges_clear(struct ranges *set)
{
    for (struct span *span; (span = ranges_first(set));) {
        unlink_span(set, span);
        free(span);
    }
    set->total_bytes = 0;
}

void ranges_give(struct ranges *set, struct span *span)
{
    struct span *before = span_starts_floor(&set->by_start, span);
    struct span *after = before ? ranges_next(before) : ranges_first(set);
    bool joins_before = before && span_end(before) == span->start;
    bool joins_after = after && after->start == span_end(span);
    set->total_bytes += span->size;

    if (joins_before && joins_after) {
        unlink_span(set, after);
        reshape(set, before, before->start, span_end(after));
        free(after);
    } else if (joins_before) {
        reshape(set, before, before->start, span_end(span));
    } else if (joins_after) {
        reshape(set, after, span->start, span_end(after));
    } else {
        link_span(set, span);
        return;
    }
    free(span);
}

struct span *ranges_take(struct ranges *set, struct span *hole, uint64_t start, uint64_t size)
{
    uint64_t end = start + size;
    bool leaves_head = hole->start < start;
    bool leaves_tail = end < span_end(hole);
    if (!leaves_head && !leaves_tail) {
        unlink_span(set, hole);
        set->total_bytes -= size;
        return hole;
    }

    struct span *taken = span_new(start, size);
    if (!taken)
        return NULL;
    if (leaves_head && leaves_tail) {
        struct span *tail = span_new(end, span_end(hole) - end);
        if (!tail) {
            free(taken);
            return NULL;
        }
        link_span(set, tail);
    }
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the tree has the tail. */
    if (leaves_head)
        reshape(set, hole, hole->start, start);
    else
        reshape(set, hole, end, span_end(hole));
    set->total_bytes -= size;
    return taken;
}

static struct span *smallest_of_at_least(struct ranges *set, uint64_t size)
{
    struct span key = {.size = size};
    return RB_NFIND(span_sizes, &set->by_size, &key);
}

struct span *ranges_best_fit(struct ranges *set, uint64_t size, uint64_t alignment)
{
    struct span *hole = smallest_of_at_least(set, size);
    for (int tries = 0; hole && tries < MAX_MISALIGNED_TRIES; tries++) {
        if (round_up(hole->start, alignment) + size <= span_end(hole))
            return hole;
        hole = RB_NEXT(span_sizes, &set->by_size, hole);
    }
    return hole ? smallest_of_at_least(set, size + alignment - 1) : NULL;
}

struct span *ranges_last_before(const struct ranges *set, uint64_t address)
{
    struct span key = {.start = address - 1};
    return address ? span_starts_floor(&set->by_start, &key) : NULL;
}

struct span *ranges_find(const struct ranges *set, uint64_t address)
{
    struct span *span = ranges_last_before(set, address + 1);
    return span && address < span_end(span) ? span : NULL;
}

struct span *ranges_first(struct ranges *set)
{
    return RB_MIN(span_starts, &set->by_start);
}

struct span *ranges_next(struct span *member)
{
    return RB_NEXT(span_starts, NULL, member);
}

struct span *ranges_largest(struct ranges *set)
{
    return RB_MAX(span_sizes, &set->by_size);
}

struct span *ranges_next_smaller(struct span *member)
{
    return RB_PREV(span_sizes, NULL, member);
}

bool ranges_are_sound(struct ranges *set)
{
    uint64_t by_start = 0, by_size = 0;
    for (struct span *span = ranges_first(set); span; span = ranges_next(span)) {
        struct span *next = ranges_next(span);
        if (span->size == 0 || (next && next->start <= span_end(span)))
            return false;
        by_start += span->size;
    }
    for (struct span *span = ranges_largest(set); span; span = ranges_next_smaller(span)) {
        struct span *next = ranges_next_smaller(span);
        if (next && compare_sizes(next, span) >= 0)
            return false;
        by_size += span->size;
    }
    return by_start == set->total_bytes && by_size == set->total_bytes;
}
