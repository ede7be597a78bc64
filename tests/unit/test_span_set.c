/* The set of free ranges and the set of dirty ones, each against a bitmap. */
#include <stdlib.h>

#include "common/span_set.h"
#include "server/core/dirty.h"
#include "tests/unit/unit.h"

enum { UNITS = 512 };

/* The start of the smallest run that holds the block, or -1. */
static int best_fit_in(const bool *is_free, uint64_t size, uint64_t alignment)
{
    int best = -1, best_size = UNITS + 1;
    for (int start = 0, end; start < UNITS; start = end + 1) {
        for (end = start; end < UNITS && is_free[end];)
            end++;
        if (round_up((uint64_t)start, alignment) + size <= (uint64_t)end &&
            end - start < best_size) {
            best = start;
            best_size = end - start;
        }
    }
    return best;
}

TEST(best_fit_is_exact_and_neighbours_merge)
{
    struct span_set set = {0};
    struct span *taken[64] = {0};
    bool is_free[UNITS];
    memset(is_free, true, sizeof is_free);
    span_set_give(&set, span_new(0, UNITS));
    for (int step = 0; step < 20000; step++) {
        struct span **slot = &taken[random_below(COUNT_OF(taken))];
        if (*slot) {
            memset(is_free + (*slot)->start, true, (*slot)->size);
            span_set_give(&set, *slot);
            *slot = NULL;
            continue;
        }
        uint64_t size = 1 + random_below(30), alignment = UINT64_C(1) << random_below(4);
        struct span *hole = span_set_best_fit(&set, size, alignment);
        assert_int_equal(hole ? (int)hole->start : -1, best_fit_in(is_free, size, alignment));
        if (hole) {
            *slot = span_set_take(&set, hole, round_up(hole->start, alignment), size);
            memset(is_free + (*slot)->start, false, size);
        }
        assert_true(span_set_is_sound(&set));
    }
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        if (taken[i])
            span_set_give(&set, taken[i]);
    assert_int_equal(span_set_largest(&set)->size, UNITS);
    span_set_clear(&set);
}

static int compare_numbers(const void *left, const void *right)
{
    return compare_u64(*(const uint64_t *)left, *(const uint64_t *)right);
}

/* Where the block went, or UINT64_MAX. */
static uint64_t take_best_fit(struct span_set *set, uint64_t size, uint64_t alignment)
{
    struct span *hole = span_set_best_fit(set, size, alignment);
    if (!hole)
        return UINT64_MAX;
    uint64_t start = round_up(hole->start, alignment);
    free(span_set_take(set, hole, start, size));
    return start;
}

TEST(a_copy_of_the_few_candidates_gives_the_same_fits)
{
    enum { HOLES = 10000, SPACING = 64, MOST_FITS = 600 };
    for (int run = 0; run < 40; run++) {
        struct span_set set = {0}, copy = {0};
        uint64_t largest = 1 + random_below(24), aligned_odds = 1 + random_below(400);
        uint64_t fits[MOST_FITS][2], sizes[2 * MOST_FITS];
        size_t count = 1 + random_below(run % 2 ? MOST_FITS : 3), copied = 0;
        for (uint64_t i = 0; i < HOLES; i++) {
            uint64_t start = i * SPACING + (random_below(aligned_odds) != 0);
            span_set_give(&set, span_new(start, 1 + random_below(largest)));
        }
        for (size_t i = 0; i < count; i++) {
            sizes[2 * i] = fits[i][0] = 1 + random_below(largest);
            fits[i][1] = UINT64_C(1) << random_below(4);
            sizes[2 * i + 1] = fits[i][0] + fits[i][1] - 1;
        }
        qsort(sizes, 2 * count, sizeof *sizes, compare_numbers);
        assert_true(span_set_copy_candidates(&copy, &set, sizes, 2 * count));
        for (struct span *hole = span_set_first(&copy); hole; hole = span_set_next(hole))
            copied++;
        assert_in_range(copied, 0, 2 * count * 257);
        for (size_t i = 0; i < count; i++)
            assert_int_equal(take_best_fit(&copy, fits[i][0], fits[i][1]),
                             take_best_fit(&set, fits[i][0], fits[i][1]));
        span_set_clear(&set);
        span_set_clear(&copy);
    }
}

TEST(dirty_covers_all_that_was_marked)
{
    for (int run = 0; run < 2000; run++) {
        struct dirty dirty = {0};
        bool is_marked[UNITS] = {0};
        for (uint64_t marks = random_below(12); marks > 0; marks--) {
            uint64_t start = random_below(UNITS - 40), size = random_below(40);
            dirty_mark(&dirty, (struct interval){start, start + size});
            memset(is_marked + start, true, size);
        }
        for (size_t i = 0; i < dirty.count; i++) {
            struct interval part = dirty.intervals[i];
            assert_true(is_marked[part.start] && is_marked[part.end - 1]);
            assert_true(i == 0 || dirty.intervals[i - 1].end < part.start);
            memset(is_marked + part.start, false, part.end - part.start);
        }
        assert_null(memchr(is_marked, true, sizeof is_marked));
    }
}

TEST(the_two_ends_of_a_block_do_not_dirty_its_middle)
{
    struct dirty dirty = {0};
    for (uint64_t i = 0; i < 10; i++) {
        dirty_mark(&dirty, (struct interval){2 * i, 2 * i + 1});
        dirty_mark(&dirty, (struct interval){GIB - 2 * i - 1, GIB - 2 * i});
    }
    for (size_t i = 0; i < dirty.count; i++)
        assert_true(dirty.intervals[i].end - dirty.intervals[i].start < 20);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(best_fit_is_exact_and_neighbours_merge),
        cmocka_unit_test(a_copy_of_the_few_candidates_gives_the_same_fits),
        cmocka_unit_test(dirty_covers_all_that_was_marked),
        cmocka_unit_test(the_two_ends_of_a_block_do_not_dirty_its_middle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
