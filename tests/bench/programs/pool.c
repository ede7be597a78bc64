/* The pool alone, with no ledger, lock or backend: pool EVENTS BUDGET. */
#include "server/pool/pool.h"

#include <stdlib.h>

#include "server/pool/plan.h"
#include "tests/bench/programs/events.h"
#include "tests/bench/programs/loops.h"

static struct pool pool;
static uint64_t budget, plan_count;
static const struct event *events;
static size_t event_count;
static struct span **blocks;

/* A miss. There is no driver, so every step succeeds at once. */
static void take_by_plan(uint64_t size, struct span **out)
{
    struct plan plan;
    uint64_t start;
    MUST(!plan_block(&pool, size, EVENT_ALIGNMENT, budget - pool.reserved_bytes, &plan, &start));
    MUST(start != NOWHERE);
    for (size_t i = 0; i < plan.count; i++)
        plan.steps[i].outcome = STEP_DONE;
    plan_commit(&plan, 0);
    MUST(!pool_take_at(&pool, start, size, out) && *out);
    plan_count++;
}

static void replay(void)
{
    for (const struct event *event = events; event < events + event_count; event++) {
        struct span **block = &blocks[event->slot];
        if (!event->size) {
            pool_give(&pool, *block, 0);
            continue;
        }
        MUST(!pool_take(&pool, event->size, EVENT_ALIGNMENT, false, block));
        if (!*block)
            take_by_plan(event->size, block);
    }
}

/* Since it was last asked. */
static void misses(uint64_t unused)
{
    (void)unused;
    MUST(!pool_check(&pool) && pool.out_bytes == 0);
    answer(plan_count);
    plan_count = 0;
}

TIMED(replay)

int main(int count, char **words)
{
    size_t size;
    MUST(count == 3);
    events = (const void *)read_file(words[1], &size);
    event_count = size / sizeof *events;
    blocks = must_allocate(event_count * sizeof *blocks);
    budget = strtoull(words[2], NULL, 10);
    MUST(!pool_init(&pool, budget, 2 * MIB));
    worker_serve((struct verb[]){{"replay", time_replay}, {"misses", misses}, {0}});
}
