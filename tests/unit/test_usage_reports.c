/* Jobs' reports of their use, beside a driver whose free memory the tests set. */
#include "server/core/ledger.h"
#include "tests/unit/unit.h"

#define TOTAL_BYTES (100 * GIB)

static struct ledger ledger;
static struct tenant tenant = {.quota_bytes = NO_QUOTA};
static struct labels no_labels = {.references = 1};

static void let_processes_use(uint64_t gibibytes)
{
    ledger_set_driver_free(&ledger, TOTAL_BYTES - gibibytes * GIB);
}

static int open_ledger(__attribute__((unused)) void **state)
{
    struct ledger_config config = {.device_bytes = TOTAL_BYTES,
                                   .heap_bytes = {TOTAL_BYTES},
                                   .granule_bytes = 2 * MIB,
                                   .random = next_random};
    assert_ok(ledger_init(&ledger, &config));
    let_processes_use(0);
    return 0;
}

static int close_ledger(__attribute__((unused)) void **state)
{
    ledger_clear(&ledger);
    assert_null(ledger_check(&ledger));
    ledger_destroy(&ledger);
    return 0;
}

static struct lease *reserve(uint64_t gibibytes, bool is_external)
{
    struct lease *lease = NULL;
    struct lease_terms terms = {.tenant = &tenant,
                                .labels = &no_labels,
                                .ttl = HOUR,
                                .reserve_bytes = gibibytes * GIB,
                                .is_external = is_external};
    assert_ok(lease_acquire(&ledger, &terms, &lease));
    return lease;
}

static void report(struct lease *lease, uint64_t gibibytes)
{
    assert_ok(usage_report_submit(&ledger, lease, gibibytes * GIB, 0));
}

static struct counters counters(void)
{
    struct counters now;
    assert_null(ledger_check(&ledger));
    ledger_read_counters(&ledger, &now);
    return now;
}

#define assert_promised(gibibytes) assert_int_equal(counters().promised_bytes, (gibibytes)*GIB)

TEST(a_strangers_growth_is_not_taken_for_the_jobs)
{
    struct lease *job = reserve(20, true);
    let_processes_use(15);
    assert_promised(5);
    report(job, 3);
    assert_promised(17);
}

TEST(growth_from_before_a_reservation_does_not_draw_on_it)
{
    reserve(5, true);
    let_processes_use(30);
    reserve(20, true);
    assert_promised(20);
    let_processes_use(38);
    assert_promised(12);
}

TEST(a_strangers_end_does_not_hide_the_jobs_use)
{
    let_processes_use(30);
    struct lease *job = reserve(20, true);
    let_processes_use(8);
    assert_promised(20);
    report(job, 8);
    assert_promised(12);
}

TEST(an_overrun_does_not_draw_on_anothers_reservation)
{
    struct lease *greedy = reserve(10, true);
    reserve(20, true);
    let_processes_use(25 + 4);
    report(greedy, 25);
    assert_promised(16);
    assert_int_equal(counters().overrun_bytes, 15 * GIB);
    report(greedy, 9);
    assert_int_equal(counters().overrun_bytes, 0);
    report(greedy, 11);
    assert_int_equal(counters().num_overruns, 1);
    assert_int_equal(ledger.event_count, 1);
}

TEST(what_a_job_frees_is_promised_again_before_it_says_so)
{
    struct lease *job = reserve(20, true);
    let_processes_use(18);
    report(job, 18);
    let_processes_use(1);
    assert_promised(19);
}

TEST(without_reports_the_estimate_returns)
{
    struct lease *job = reserve(20, true);
    let_processes_use(15);
    report(job, 3);
    ledger_advance(&ledger, USAGE_REPORT_LIFETIME - 1, 0);
    assert_promised(17);
    ledger_advance(&ledger, USAGE_REPORT_LIFETIME, 0);
    assert_promised(5);
    assert_int_equal(counters().measured_reserve_bytes + counters().measured_used_bytes, 0);
}

TEST(a_late_report_is_ignored)
{
    struct lease *job = reserve(20, true);
    assert_ok(usage_report_submit(&ledger, job, GIB, 8));
    assert_ok(usage_report_submit(&ledger, job, 30 * GIB, 7));
    assert_int_equal(counters().measured_used_bytes, GIB);
}

TEST(a_false_report_takes_nothing_that_another_was_promised)
{
    let_processes_use(10);
    struct lease *liar = reserve(50, true);
    report(liar, 50);
    assert_promised(40);
    struct lease *other = reserve(50, false);
    report(liar, 0);
    assert_int_equal(ledger_room_under(&ledger, liar->reservation), 40 * GIB);
    assert_int_equal(ledger_room_under(&ledger, other->reservation), 50 * GIB);
}

TEST(only_an_external_reservation_has_a_use)
{
    assert_fails(usage_report_submit(&ledger, reserve(1, false), 1, 0), WRONG_STATE, "no external");
    assert_fails(usage_report_submit(&ledger, reserve(0, false), 1, 0), WRONG_STATE, "no external");
    assert_fails(usage_report_submit(&ledger, reserve(1, true), UINT64_MAX, 0), INVALID_ARGUMENT,
                 "overflow");
}

#define ON_NEW_LEDGER(test) cmocka_unit_test_setup_teardown(test, open_ledger, close_ledger)

int main(void)
{
    const struct CMUnitTest tests[] = {
        ON_NEW_LEDGER(a_strangers_growth_is_not_taken_for_the_jobs),
        ON_NEW_LEDGER(growth_from_before_a_reservation_does_not_draw_on_it),
        ON_NEW_LEDGER(a_strangers_end_does_not_hide_the_jobs_use),
        ON_NEW_LEDGER(an_overrun_does_not_draw_on_anothers_reservation),
        ON_NEW_LEDGER(what_a_job_frees_is_promised_again_before_it_says_so),
        ON_NEW_LEDGER(without_reports_the_estimate_returns),
        ON_NEW_LEDGER(a_late_report_is_ignored),
        ON_NEW_LEDGER(a_false_report_takes_nothing_that_another_was_promised),
        ON_NEW_LEDGER(only_an_external_reservation_has_a_use),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
