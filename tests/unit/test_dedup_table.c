/* The table of request ids, and the clock that ages it. */
#include <stdio.h>

#include "server/base/lease_clock.h"
#include "server/core/dedup_table.h"
#include "tests/unit/unit.h"

static const uint8_t one[FINGERPRINT_BYTES] = {1}, other[FINGERPRINT_BYTES] = {2};
static struct dedup_table table;

/* Whether the id was new. If so it is finished at once. */
static bool is_new(const char *id, uint64_t now)
{
    struct dedup_entry *request;
    bool result;
    assert_ok(dedup_table_claim(&table, id, one, now, &request, &result));
    if (result)
        dedup_table_finish(&table, request, NULL, NULL, 0, now);
    return result;
}

TEST(an_id_is_remembered_for_a_minute)
{
    struct dedup_entry *request;
    bool ignored;
    table = (struct dedup_table){0};
    assert_true(is_new("a", SECOND));
    assert_false(is_new("a", 60 * SECOND));
    assert_fails(dedup_table_claim(&table, "a", other, 60 * SECOND, &request, &ignored),
                 INVALID_ARGUMENT, "other arguments");
    assert_true(is_new("a", 61 * SECOND));
    dedup_table_destroy(&table);
}

TEST(a_full_table_drops_its_oldest_finished_entry)
{
    struct dedup_entry *running;
    bool ignored;
    char id[16];
    table = (struct dedup_table){0};
    assert_ok(dedup_table_claim(&table, "running", one, 0, &running, &ignored));
    for (int i = 0; i < MAX_REQUESTS + 10; i++) {
        (void)snprintf(id, sizeof id, "%d", i);
        assert_true(is_new(id, 0));
    }
    assert_true(table.count <= MAX_REQUESTS);
    assert_false(is_new("running", 0));
    assert_false(is_new("100", 0));
    assert_true(is_new("0", 0));
    dedup_table_finish(&table, running, NULL, NULL, 0, 0);
    dedup_table_destroy(&table);
}

TEST(a_pause_does_not_count_on_the_lease_clock)
{
    struct lease_clock clock = {0};
    assert_int_equal(lease_clock_tick(&clock, 100 * MILLISECOND), 100 * MILLISECOND);
    assert_int_equal(lease_clock_tick(&clock, HOUR), 350 * MILLISECOND);
    assert_int_equal(lease_clock_tick(&clock, HOUR - 1), 350 * MILLISECOND);
    assert_int_equal(lease_clock_tick(&clock, HOUR + MILLISECOND), 351 * MILLISECOND);
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(an_id_is_remembered_for_a_minute),
        cmocka_unit_test(a_full_table_drops_its_oldest_finished_entry),
        cmocka_unit_test(a_pause_does_not_count_on_the_lease_clock),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
