/* Judges each answer and counts it, so that a check which has gone idle shows. */
#include <stdio.h>

#include "tests/sim/model.h"

#define TOPIC_ROW(name, answers) {#name, answers},
static const struct {
    const char *name;
    uint64_t answers;
} topics[] = {OPERATIONS(TOPIC_ROW) OCCASIONS(TOPIC_ROW)};

static uint64_t counts[TOPIC_COUNT][STATUS_COUNT];
static struct moment step_start;

struct moment moment_now(void)
{
    return (struct moment){{faults[FAULT_MALLOC].count, faults[FAULT_DRIVER].count}};
}

uint64_t excuses_since(struct moment moment)
{
    uint64_t excuses = 0;
    if (moment.faults[FAULT_MALLOC] < faults[FAULT_MALLOC].count)
        excuses |= IS(OUT_OF_HOST_MEMORY);
    if (moment.faults[FAULT_DRIVER] < faults[FAULT_DRIVER].count)
        excuses |= IS(INTERNAL);
    return excuses;
}

void tally_begin_step(void)
{
    step_start = moment_now();
}

void tally(enum topic topic)
{
    counts[topic][STATUS_OK]++;
}

bool answer(enum topic topic, gpupool_error *error, uint64_t allowed)
{
    enum status status = error ? error->status : STATUS_OK;
    if (!(allowed >> status & 1))
        fail("%s gave %s (%s), where the model expects %s", topics[topic].name, status_name(status),
             error ? error->message : "", status_name((enum status)__builtin_ctzll(allowed)));
    counts[topic][status]++;
    if (status == STATUS_OUT_OF_HOST_MEMORY && topic != ON_restore)
        model.unclear_refusals++;
    error_free(error);
    return status == STATUS_OK;
}

bool answer_now(enum topic topic, gpupool_error *error, uint64_t allowed)
{
    return answer(topic, error, allowed | excuses_since(step_start));
}

uint64_t tally_count(enum topic topic)
{
    return counts[topic][STATUS_OK];
}

void tally_clear(void)
{
    memset(counts, 0, sizeof counts);
}

void tally_print(void)
{
    for (size_t topic = 0; topic < TOPIC_COUNT; topic++) {
        printf("%-28s %9" PRIu64, topics[topic].name, counts[topic][STATUS_OK]);
        for (enum status status = STATUS_OK + 1; status < STATUS_COUNT; status++)
            if (counts[topic][status])
                printf("  %s %" PRIu64, status_name(status), counts[topic][status]);
        printf("\n");
    }
}

bool tally_has_every_operation(void)
{
    bool has_all = true;
#define HAS_SUCCEEDED(name, answers) has_all = has_all && counts[ON_##name][STATUS_OK];
    OPERATIONS(HAS_SUCCEEDED)
    return has_all;
}

size_t tally_gaps(bool prints)
{
    size_t gaps = 0;
    for (size_t topic = 0; topic < TOPIC_COUNT; topic++) {
        for (enum status status = STATUS_OK; status < STATUS_COUNT; status++) {
            if (topics[topic].answers >> status & 1 && !counts[topic][status]) {
                if (prints)
                    printf("%s never gave %s\n", topics[topic].name, status_name(status));
                gaps++;
            }
        }
    }
    return gaps;
}
