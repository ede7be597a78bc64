/* The set of free ranges and the set of dirty ones, each against a bitmap. */
#include "common/ranges.h"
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
    struct ranges set = {0};
    struct span *taken[64] = {0};
    bool is_free[UNITS];
    memset(is_free, true, sizeof is_free);
    ranges_give(&set, span_new(0, UNITS));
    for (int step = 0; step < 20000; step++) {
        struct span **slot = &taken[random_below(COUNT_OF(taken))];
        if (*slot) {
            memset(is_free + (*slot)->start, true, (*slot)->size);
            ranges_give(&set, *slot);
            *slot = NULL;
            continue;
        }
        uint64_t size = 1 + random_below(30), alignment = UINT64_C(1) << random_below(4);
        struct span *hole = ranges_best_fit(&set, size, alignment);
        assert_int_equal(hole ? (int)hole->start : -1, best_fit_in(is_free, size, alignment));
        if (hole) {
            *slot = ranges_take(&set, hole, round_up(hole->start, alignment), size);
            memset(is_free + (*slot)->start, false, size);
        }
        assert_true(ranges_are_sound(&set));
    }
    for (size_t i = 0; i < COUNT_OF(taken); i++)
        if (taken[i])
            ranges_give(&set, taken[i]);
    assert_int_equal(ranges_largest(&set)->size, UNITS);
    ranges_clear(&set);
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
        cmocka_unit_test(dirty_covers_all_that_was_marked),
        cmocka_unit_test(the_two_ends_of_a_block_do_not_dirty_its_middle),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
