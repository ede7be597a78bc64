#include "common/span_set.h"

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
    if (a->size != b->size)
        return compare_u64(a->size, b->size);
    return compare_starts(a, b);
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

/* ---- Size classes ---- */

/* The class is made of the size's highest bit and the two after it, so a larger size never has a
 * lower class. */
static unsigned class_of(uint64_t size)
{
    if (size < 4)
        return 0;
    unsigned power = 63 - (unsigned)__builtin_clzll(size);
    return 4 * power + (unsigned)(size >> (power - 2) & 3);
}

static void link_size(struct span_set *set, struct span *span)
{
    unsigned size_class = class_of(span->size);
    RB_INSERT(span_sizes, &set->by_size[size_class], span);
    set->filled[size_class / 64] |= UINT64_C(1) << size_class % 64;
}

static void unlink_size(struct span_set *set, struct span *span)
{
    unsigned size_class = class_of(span->size);
    RB_REMOVE(span_sizes, &set->by_size[size_class], span);
    if (RB_EMPTY(&set->by_size[size_class]))
        set->filled[size_class / 64] &= ~(UINT64_C(1) << size_class % 64);
}

/* The smallest member of this class or a higher one. It reads `filled` a word at a time. */
static struct span *smallest_from(struct span_set *set, unsigned size_class)
{
    while (size_class < SIZE_CLASSES) {
        uint64_t bits = set->filled[size_class / 64] >> size_class % 64;
        if (bits)
            return RB_MIN(span_sizes, &set->by_size[size_class + (unsigned)__builtin_ctzll(bits)]);
        size_class += 64 - size_class % 64;
    }
    return NULL;
}

/* The largest member of the classes below this one. */
static struct span *largest_below(struct span_set *set, unsigned size_class)
{
    while (size_class > 0) {
        unsigned highest = size_class - 1;
        uint64_t bits = set->filled[highest / 64] << (63 - highest % 64);
        if (bits)
            return RB_MAX(span_sizes, &set->by_size[highest - (unsigned)__builtin_clzll(bits)]);
        size_class = highest - highest % 64;
    }
    return NULL;
}

/* ---- Changing the set ---- */

static void link_span(struct span_set *set, struct span *span)
{
    RB_INSERT(span_starts, &set->by_start, span);
    link_size(set, span);
}

/* Like link_span, but it saves the search, since the parent has been found already. */
static void link_below(struct span_set *set, struct span *parent, struct span *span)
{
    enum tree_side side = parent && span->start < parent->start ? TREE_LEFT : TREE_RIGHT;
    RB_ROOT(&set->by_start) =
        tree_attach(RB_ROOT(&set->by_start), offsetof(struct span, by_start), span, parent, side);
    link_size(set, span);
}

static void unlink_span(struct span_set *set, struct span *span)
{
    RB_REMOVE(span_starts, &set->by_start, span);
    unlink_size(set, span);
}

/* The member keeps its place among its neighbours, so only the tree of sizes changes. */
static void reshape(struct span_set *set, struct span *member, uint64_t start, uint64_t end)
{
    unlink_size(set, member);
    member->start = start;
    member->size = end - start;
    link_size(set, member);
}

void span_set_clear(struct span_set *set)
{
    while (!RB_EMPTY(&set->by_start)) {
        struct span *span = span_set_first(set);
        unlink_span(set, span);
        free(span);
    }
    set->total_bytes = 0;
}

void span_set_give(struct span_set *set, struct span *span)
{
    struct span *before = NULL, *after = NULL, *parent = NULL;
    for (struct span *node = RB_ROOT(&set->by_start); node;) {
        parent = node;
        if (node->start < span->start) {
            before = node;
            node = RB_RIGHT(node, by_start);
        } else {
            after = node;
            node = RB_LEFT(node, by_start);
        }
    }
    INVARIANT(span->size > 0);
    INVARIANT(!before || span_end(before) <= span->start);
    INVARIANT(!after || span_end(span) <= after->start);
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

struct span *span_set_take(struct span_set *set, struct span *hole, uint64_t start, uint64_t size)
{
    uint64_t end = start + size;
    INVARIANT(size > 0 && hole->start <= start && end <= span_end(hole));
    bool leaves_head = hole->start < start;
    bool leaves_tail = end < span_end(hole);
    if (!leaves_head && !leaves_tail) {
        unlink_span(set, hole);
        SUBTRACT(set->total_bytes, size);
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
    SUBTRACT(set->total_bytes, size);
    return taken;
}

/* ---- Finding a fit ---- */

static struct span *smallest_of_at_least(struct span_set *set, uint64_t size)
{
    struct span *found = NULL;
    for (struct span *node = RB_ROOT(&set->by_size[class_of(size)]); node;) {
        if (node->size >= size) {
            found = node;
            node = RB_LEFT(node, by_size);
        } else {
            node = RB_RIGHT(node, by_size);
        }
    }
    if (found)
        return found;
    return smallest_from(set, class_of(size) + 1);
}

static struct span *next_larger(struct span_set *set, struct span *member)
{
    struct span *next = RB_NEXT(span_sizes, NULL, member);
    if (next)
        return next;
    return smallest_from(set, class_of(member->size) + 1);
}

struct span *span_set_best_fit(struct span_set *set, uint64_t size, uint64_t alignment)
{
    INVARIANT(is_power_of_two(alignment));
    struct span *hole = smallest_of_at_least(set, size);
    for (int tries = 0; hole && tries < MAX_MISALIGNED_TRIES; tries++) {
        if (round_up(hole->start, alignment) + size <= span_end(hole))
            return hole;
        hole = next_larger(set, hole);
    }
    if (!hole)
        return NULL;
    return smallest_of_at_least(set, size + alignment - 1);
}

bool span_set_copy_member(struct span_set *copy, const struct span *member)
{
    if (!member || span_set_find(copy, member->start))
        return true;
    struct span *span = span_new(member->start, member->size);
    if (span)
        span_set_give(copy, span);
    return span != NULL;
}

/* A fit passes over some misaligned members at most, and those that others have taken. A member
 * that the copy has already does not count, since it may have grown there. */
bool span_set_copy_candidates(struct span_set *copy, struct span_set *set, const uint64_t *sizes,
                              size_t count)
{
    const uint64_t *size = sizes, *end = sizes + count;
    size_t to_pass = 0, to_take = 0;
    struct span *hole = NULL;
    while (to_take || size < end) {
        if (to_take)
            hole = next_larger(set, hole);
        else
            hole = smallest_of_at_least(set, *size);
        if (!hole)
            break;
        for (; size < end && *size <= hole->size; size++) {
            to_pass = MAX_MISALIGNED_TRIES;
            to_take++;
        }
        if (span_set_find(copy, hole->start))
            continue;
        if (!span_set_copy_member(copy, hole))
            return false;
        if (to_pass)
            to_pass--;
        else
            to_take--;
    }
    return true;
}

/* ---- Looking up and walking ---- */

struct span *span_set_last_before(const struct span_set *set, uint64_t address)
{
    if (address == 0)
        return NULL;
    struct span key = {.start = address - 1};
    return span_starts_floor(&set->by_start, &key);
}

struct span *span_set_find(const struct span_set *set, uint64_t address)
{
    struct span *span = span_set_last_before(set, address + 1);
    return span && address < span_end(span) ? span : NULL;
}

struct span *span_set_first(struct span_set *set)
{
    return RB_MIN(span_starts, &set->by_start);
}

struct span *span_set_next(struct span *member)
{
    return RB_NEXT(span_starts, NULL, member);
}

struct span *span_set_largest(struct span_set *set)
{
    return largest_below(set, SIZE_CLASSES);
}

struct span *span_set_next_smaller(struct span_set *set, struct span *member)
{
    struct span *next = RB_PREV(span_sizes, NULL, member);
    if (next)
        return next;
    return largest_below(set, class_of(member->size));
}

bool span_set_is_sound(struct span_set *set)
{
    uint64_t by_start = 0, by_size = 0;
    for (struct span *span = span_set_first(set); span; span = span_set_next(span)) {
        struct span *next = span_set_next(span);
        if (span->size == 0 || (next && next->start <= span_end(span)))
            return false;
        by_start += span->size;
    }
    for (struct span *span = span_set_largest(set); span; span = span_set_next_smaller(set, span)) {
        struct span *next = span_set_next_smaller(set, span);
        if (next && compare_sizes(next, span) >= 0)
            return false;
        by_size += span->size;
    }
    return by_start == set->total_bytes && by_size == set->total_bytes;
}
