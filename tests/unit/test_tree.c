/* The trees, against an array. */
#include <stdlib.h>

#include "common/base.h"
#include "common/tree.h"
#include "tests/unit/unit.h"

enum { KEYS = 200, STEPS = 20000 };

struct item {
    uint64_t key;
    RB_ENTRY(item) in_tree;
    bool is_in;
};

RB_HEAD(items, item);

static int compare_items(const struct item *a, const struct item *b)
{
    return compare_u64(a->key, b->key);
}

TREE_DEFINE(items, item, in_tree, compare_items)

/* Checks the links and the colours at and below an item. */
static int black_height(const struct item *item, const struct item *parent)
{
    if (!item)
        return 0;
    assert_ptr_equal(item->in_tree.parent, parent);
    assert_false(item->in_tree.is_red && (!parent || parent->in_tree.is_red));
    int height = black_height(RB_LEFT(item, in_tree), item);
    assert_int_equal(black_height(RB_RIGHT(item, in_tree), item), height);
    return height + (item->in_tree.is_red ? 0 : 1);
}

static void check_searches(struct items *tree, struct item all[KEYS])
{
    struct item *before = NULL, *after = RB_MIN(items, tree);
    for (struct item *item = all; item < all + KEYS; item++) {
        assert_ptr_equal(RB_FIND(items, tree, item), item->is_in ? item : NULL);
        assert_ptr_equal(RB_NFIND(items, tree, item), after);
        if (item->is_in) {
            assert_ptr_equal(after, item);
            assert_ptr_equal(RB_PREV(items, tree, item), before);
            assert_ptr_equal(RB_INSERT(items, tree, &(struct item){.key = item->key}), item);
            before = item;
            after = RB_NEXT(items, tree, item);
        }
        assert_ptr_equal(items_floor(tree, item), before);
    }
    assert_null(after);
    assert_ptr_equal(RB_MAX(items, tree), before);
}

static void stays_ordered_and_balanced(void **state)
{
    (void)state;
    struct item all[KEYS] = {0};
    struct items tree = {0};
    for (size_t i = 0; i < KEYS; i++)
        all[i].key = i;
    for (int step = 0; step < STEPS; step++) {
        struct item *item = &all[random_below(KEYS)];
        /* It fills and empties in turn. */
        bool is_wanted = step / 2000 % 3 == 2 ? !item->is_in : step / 2000 % 3 == 0;
        if (is_wanted && !item->is_in)
            assert_null(RB_INSERT(items, &tree, item));
        else if (!is_wanted && item->is_in)
            RB_REMOVE(items, &tree, item);
        else
            continue;
        item->is_in = is_wanted;
        (void)black_height(RB_ROOT(&tree), NULL);
        check_searches(&tree, all);
    }
}

int main(void)
{
    const struct CMUnitTest tests[] = {cmocka_unit_test(stays_ordered_and_balanced)};
    return cmocka_run_group_tests(tests, NULL, NULL);
}
