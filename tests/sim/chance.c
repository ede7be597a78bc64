/* Everything that is left to chance: the seeded numbers, and which calls fail. */
#include "common/random.h"
#include "tests/sim/sim.h"

struct faults faults[FAULT_SOURCES];
bool faults_are_paused;
static uint64_t state;

void chance_seed(uint64_t seed)
{
    state = seed * UINT64_C(0xd1342543de82ef95);
}

/* SplitMix64. It stands in for the daemon's source of ids too. */
uint64_t random_u64(void)
{
    state += UINT64_C(0x9e3779b97f4a7c15);
    uint64_t value = state;
    value = (value ^ value >> 30) * UINT64_C(0xbf58476d1ce4e5b9);
    value = (value ^ value >> 27) * UINT64_C(0x94d049bb133111eb);
    return value ^ value >> 31;
}

uint64_t below(uint64_t bound)
{
    return bound ? random_u64() % bound : 0;
}

bool fault_strikes(enum fault_source source)
{
    struct faults *plan = &faults[source];
    if (faults_are_paused)
        return false;
    plan->calls++;
    bool strikes = (plan->first <= plan->calls && plan->calls <= plan->last) || one_in(plan->odds);
    if (strikes)
        plan->count++;
    return strikes;
}

void faults_stop(void)
{
    for (size_t i = 0; i < FAULT_SOURCES; i++) {
        faults[i].odds = 0;
        faults[i].last = 0;
    }
}
