#include "common/rpc/direct/spin.h"
#include "tests/unit/unit.h"

struct peer {
    bool is_ready, was_asked;
};

static bool ask(void *state)
{
    struct peer *peer = state;
    peer->was_asked = true;
    return peer->is_ready;
}

/* Waits until one wait spins, and gives how many slept at once before it. */
static unsigned count_skipped_waits(struct spin *spin, bool is_ready)
{
    for (unsigned count = 0; count < 1000; count++) {
        struct peer peer = {.is_ready = is_ready};
        bool has_succeeded = spin_until(spin, ask, &peer);
        assert_int_equal(has_succeeded, peer.was_asked && is_ready);
        if (peer.was_asked)
            return count;
    }
    return UINT32_MAX;
}

TEST(each_failure_doubles_the_waits_that_do_not_spin_up_to_a_limit)
{
    static const unsigned expected[] = {0, 1, 3, 7, 15, 31, 63, 127, 255, 255};
    struct spin spin = {.is_allowed = true};
    for (size_t i = 0; i < COUNT_OF(expected); i++)
        assert_int_equal(count_skipped_waits(&spin, false), expected[i]);
}

TEST(each_success_halves_what_the_next_failure_costs)
{
    struct spin spin = {.is_allowed = true};
    for (size_t i = 0; i < 5; i++)
        (void)count_skipped_waits(&spin, false);
    assert_int_equal(count_skipped_waits(&spin, true), 31);
    assert_int_equal(count_skipped_waits(&spin, true), 0);
    assert_int_equal(count_skipped_waits(&spin, false), 0);
    assert_int_equal(count_skipped_waits(&spin, false), 15);
}

TEST(after_a_long_wait_the_next_few_do_not_spin)
{
    struct spin spin = {.is_allowed = true};
    assert_int_equal(count_skipped_waits(&spin, true), 0);
    for (size_t i = 0; i < 3; i++) {
        spin.began_at -= 2 * LONG_WAIT;
        spin_note_waking(&spin);
    }
    assert_int_equal(count_skipped_waits(&spin, true), WAITS_AFTER_LONG_ONE);
    assert_int_equal(count_skipped_waits(&spin, true), 0);
}

TEST(the_setting_turns_it_off)
{
    struct spin spin = {0};
    require(unsetenv("GPUPOOL_SPIN") == 0);
    assert_ok(spin_read_setting(&spin.is_allowed));
    assert_int_equal(count_skipped_waits(&spin, true), 0);
    require(setenv("GPUPOOL_SPIN", "0", true) == 0);
    assert_ok(spin_read_setting(&spin.is_allowed));
    assert_int_equal(count_skipped_waits(&spin, true), UINT32_MAX);
    require(setenv("GPUPOOL_SPIN", "perhaps", true) == 0);
    assert_fails(spin_read_setting(&spin.is_allowed), INVALID_ARGUMENT, "GPUPOOL_SPIN");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(each_failure_doubles_the_waits_that_do_not_spin_up_to_a_limit),
        cmocka_unit_test(each_success_halves_what_the_next_failure_costs),
        cmocka_unit_test(after_a_long_wait_the_next_few_do_not_spin),
        cmocka_unit_test(the_setting_turns_it_off),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
