/* The queue in which tenants take turns. */
#include "server/base/fair_queue.h"
#include "server/core/tenant.h"
#include "tests/unit/unit.h"

static struct tenant many, few;

TEST(a_newcomer_waits_for_one_item_of_each_other_tenant)
{
    struct fair_queue queue = {0};
    struct fair_queue_item flood[100], own[2] = {{.tenant = &few}, {.tenant = &few}}, upkeep = {0};
    for (size_t i = 0; i < COUNT_OF(flood); i++) {
        flood[i].tenant = &many;
        fair_queue_add(&queue, &flood[i]);
    }
    fair_queue_add(&queue, &own[0]);
    fair_queue_add(&queue, &own[1]);
    fair_queue_add(&queue, &upkeep);

    const struct fair_queue_item *const expected[] = {&flood[0], &own[0], &upkeep, &flood[1],
                                                      &own[1]};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_ptr_equal(fair_queue_take(&queue), expected[i]);
    fair_queue_add(&queue, &flood[0]);
    for (size_t i = 2; i <= COUNT_OF(flood); i++)
        assert_ptr_equal(fair_queue_take(&queue), &flood[i % COUNT_OF(flood)]);
    assert_null(fair_queue_take(&queue));
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(a_newcomer_waits_for_one_item_of_each_other_tenant),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
