/* The simulator's command line, and how it reports a failure. */
#include <getopt.h>
#include <sanitizer/common_interface_defs.h>
#include <signal.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

#include "tests/sim/sim.h"

enum { SECONDS_TO_HANG = 120, STEPS_A_SECOND_AT_LEAST = 1000, SEEDS_TO_FIND_A_SCRIPT = 10000 };

enum { COVER_PATIENCE = 10 };

static const char usage[] =
    "Usage: sim [--seed N] [--seeds N] [--steps N] [--cover]\n"
    "       sim --sweep [--seed N]\n"
    "\n"
    "  --seed N    the first seed (1)\n"
    "  --seeds N   how many to run (1)\n"
    "  --steps N   for each seed (10000)\n"
    "  --cover     fail unless every operation succeeded and met each of its refusals,\n"
    "              after running up to ten times the seeds\n"
    "  --sweep     fail each malloc and each driver call of a run through every operation\n";

static char replay[256];

static void print_replay(void)
{
    if (write(STDERR_FILENO, replay, strlen(replay)) < 0)
        _exit(1);
}

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)fprintf(stderr, "sim: step %" PRIu64 ": ", world.steps);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    print_replay();
    _exit(1);
}

static void on_signal(int number)
{
    print_replay();
    (void)signal(number, SIG_DFL);
    (void)raise(number);
}

static void explain_crashes(void)
{
#ifdef __SANITIZE_ADDRESS__
    __sanitizer_set_death_callback(print_replay);
#else
    (void)signal(SIGSEGV, on_signal);
#endif
    (void)signal(SIGABRT, on_signal);
    (void)signal(SIGALRM, on_signal);
}

static void simulate(const char *program, uint64_t first, uint64_t seeds, uint64_t steps,
                     bool must_cover)
{
    uint64_t total = 0, done = 0;
    /* Any change to the product changes what each seed meets, so a rare answer may need more. */
    for (; done < seeds || (must_cover && done / COVER_PATIENCE < seeds && tally_gaps(false));
         done++) {
        uint64_t seed = first + done;
        (void)snprintf(replay, sizeof replay,
                       "sim: seed %" PRIu64 " failed; replay it with: %s --seed %" PRIu64
                       " --steps %" PRIu64 "\n",
                       seed, program, seed, steps);
        alarm((unsigned)(SECONDS_TO_HANG + steps / STEPS_A_SECOND_AT_LEAST));
        run_seed(seed, steps);
        total += world.steps;
    }
    tally_print();
    uint64_t crashes = tally_count(ON_crash) + tally_count(ON_crash_in_restore) +
                       tally_count(ON_crash_in_handover);
    printf("%" PRIu64 " steps over %" PRIu64 " seeds, with %" PRIu64 " crashes and %" PRIu64
           " restores, found no fault\n",
           total, done, crashes, tally_count(ON_restore));
}

struct sweep {
    const char *what;
    enum fault_source source;
    bool goes_on, is_fatal;
};

static void run_with_fault(const char *program, uint64_t seed, const struct sweep *sweep,
                           uint64_t number)
{
    (void)snprintf(replay, sizeof replay,
                   "sim: seed %" PRIu64 " failed with N = %" PRIu64
                   " for \"%s\"; replay it with: %s --sweep --seed %" PRIu64 "\n",
                   seed, number, sweep->what, program, seed);
    alarm(SECONDS_TO_HANG);
    memset(faults, 0, sizeof faults);
    faults[sweep->source].first = number;
    faults[sweep->source].last = number && sweep->goes_on ? UINT64_MAX : number;
    run_script(seed, sweep->is_fatal);
}

static void sweep_faults(const char *program, uint64_t first)
{
    static const struct sweep sweeps[] = {
        {"the Nth malloc fails", FAULT_MALLOC, false, false},
        {"mallocs fail from the Nth on", FAULT_MALLOC, true, false},
        {"the Nth driver call fails", FAULT_DRIVER, false, false},
        {"driver calls fail from the Nth on", FAULT_DRIVER, true, false},
        {"the Nth driver call loses the device", FAULT_DRIVER, false, true},
    };
    uint64_t seed = first;
    for (;; seed++) {
        EXPECT(seed - first < SEEDS_TO_FIND_A_SCRIPT);
        tally_clear();
        run_with_fault(program, seed, sweeps, 0);
        if (tally_has_every_operation())
            break;
    }
    printf("in the %" PRIu64 " steps of seed %" PRIu64 " every operation succeeds\n", world.steps,
           seed);
    for (const struct sweep *sweep = sweeps; sweep < sweeps + COUNT_OF(sweeps); sweep++) {
        uint64_t runs = 0;
        for (;; runs++) {
            run_with_fault(program, seed, sweep, runs + 1);
            if (faults[sweep->source].count == 0)
                break;
        }
        EXPECT(runs > 0);
        printf("%s: %" PRIu64 " runs found no fault\n", sweep->what, runs);
    }
}

static bool parse_number(const char *text, uint64_t *out)
{
    char *end;
    *out = strtoull(text, &end, 10);
    return *text >= '0' && *text <= '9' && !*end && *out > 0 && *out < UINT64_MAX;
}

int main(int argc, char **argv)
{
    enum { SEED, SEEDS, STEPS, COVER, SWEEP, HELP, OPTION_COUNT };
    static const struct option options[] = {
        {"seed", required_argument, NULL, SEED},
        {"seeds", required_argument, NULL, SEEDS},
        {"steps", required_argument, NULL, STEPS},
        {"cover", no_argument, NULL, COVER},
        {"sweep", no_argument, NULL, SWEEP},
        {"help", no_argument, NULL, HELP},
        {0},
    };
    uint64_t values[OPTION_COUNT] = {[SEED] = 1, [SEEDS] = 1, [STEPS] = 10000};
    bool is_valid = true;
    while (is_valid) {
        int option = getopt_long(argc, argv, "", options, NULL);
        if (option == -1)
            break;
        is_valid = option < OPTION_COUNT && parse_number(optarg ? optarg : "1", &values[option]);
    }
    if (values[HELP])
        return fputs(usage, stdout) < 0;
    if (!is_valid || optind < argc) {
        (void)fputs(usage, stderr);
        return 2;
    }

    explain_crashes();
    if (values[SWEEP])
        sweep_faults(argv[0], values[SEED]);
    else
        simulate(argv[0], values[SEED], values[SEEDS], values[STEPS], values[COVER]);
    return values[COVER] && tally_gaps(true) > 0;
}
