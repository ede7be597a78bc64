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

/* A larger size never has a lower class. */
static unsigned class_of(uint64_t size)
{
    unsigned power = 63 - (unsigned)__builtin_clzll(size | 4);
    return size < 4 ? 0 : 4 * power + (unsigned)(size >> (power - 2) & 3);
}

static void link_size(struct ranges *set, struct span *span)
{
    unsigned size_class = class_of(span->size);
    RB_INSERT(span_sizes, &set->by_size[size_class], span);
    set->filled[size_class / 64] |= UINT64_C(1) << size_class % 64;
}

static void unlink_size(struct ranges *set, struct span *span)
{
    unsigned size_class = class_of(span->size);
    RB_REMOVE(span_sizes, &set->by_size[size_class], span);
    set->filled[size_class / 64] ^= (uint64_t)RB_EMPTY(&set->by_size[size_class])
                                    << size_class % 64;
}

static struct span *smallest_from(struct ranges *set, unsigned size_class)
{
    for (; size_class < SIZE_CLASSES; size_class = (size_class | 63) + 1) {
        uint64_t bits = set->filled[size_class / 64] >> size_class % 64;
        if (bits)
            return RB_MIN(span_sizes, &set->by_size[size_class + (unsigned)__builtin_ctzll(bits)]);
    }
    return NULL;
}

static struct span *largest_below(struct ranges *set, unsigned size_class)
{
    for (; size_class-- > 0; size_class &= ~63U) {
        uint64_t bits = set->filled[size_class / 64] << (63 - size_class % 64);
        if (bits)
            return RB_MAX(span_sizes, &set->by_size[size_class - (unsigned)__builtin_clzll(bits)]);
    }
    return NULL;
}

static void link_span(struct ranges *set, struct span *span)
{
    RB_INSERT(span_starts, &set->by_start, span);
    link_size(set, span);
}

/* For one whose place has been found already. */
static void link_below(struct ranges *set, struct span *parent, struct span *span)
{
    RB_SET(span, parent, by_start);
    *(!parent                       ? &RB_ROOT(&set->by_start)
      : span->start < parent->start ? &RB_LEFT(parent, by_start)
                                    : &RB_RIGHT(parent, by_start)) = span;
    span_starts_RB_INSERT_COLOR(&set->by_start, span);
    link_size(set, span);
}

static void unlink_span(struct ranges *set, struct span *span)
{
    RB_REMOVE(span_starts, &set->by_start, span);
    unlink_size(set, span);
}

/* The member keeps its place among its neighbours, so only the tree of sizes changes. */
static void reshape(struct ranges *set, struct span *member, uint64_t start, uint64_t end)
{
    unlink_size(set, member);
    member->start = start;
    member->size = end - start;
    link_size(set, member);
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
    struct span *before = NULL, *after = NULL, *parent = NULL;
    for (struct span *node = RB_ROOT(&set->by_start); node;) {
        bool is_before = node->start < span->start;
        parent = node;
        before = is_before ? node : before;
        after = is_before ? after : node;
        node = is_before ? RB_RIGHT(node, by_start) : RB_LEFT(node, by_start);
    }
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
        link_below(set, parent, span);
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
    struct span *found = NULL;
    for (struct span *node = RB_ROOT(&set->by_size[class_of(size)]); node;) {
        found = node->size >= size ? node : found;
        node = node->size >= size ? RB_LEFT(node, by_size) : RB_RIGHT(node, by_size);
    }
    return found ? found : smallest_from(set, class_of(size) + 1);
}

struct span *ranges_best_fit(struct ranges *set, uint64_t size, uint64_t alignment)
{
    struct span *hole = smallest_of_at_least(set, size);
    for (int tries = 0; hole && tries < MAX_MISALIGNED_TRIES; tries++) {
        if (round_up(hole->start, alignment) + size <= span_end(hole))
            return hole;
        struct span *next = RB_NEXT(span_sizes, NULL, hole);
        hole = next ? next : smallest_from(set, class_of(hole->size) + 1);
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
    return largest_below(set, SIZE_CLASSES);
}

struct span *ranges_next_smaller(struct ranges *set, struct span *member)
{
    struct span *next = RB_PREV(span_sizes, NULL, member);
    return next ? next : largest_below(set, class_of(member->size));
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
    for (struct span *span = ranges_largest(set); span; span = ranges_next_smaller(set, span)) {
        struct span *next = ranges_next_smaller(set, span);
        if (next && compare_sizes(next, span) >= 0)
            return false;
        by_size += span->size;
    }
    return by_start == set->total_bytes && by_size == set->total_bytes;
}
