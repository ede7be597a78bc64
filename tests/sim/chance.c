/* Everything that is left to chance: the seeded numbers, and which calls fail. */
#include <stdio.h>
#include <stdlib.h>

#include "common/random.h"
#include "tests/sim/sim.h"

struct faults faults[FAULT_SOURCES];
uint64_t live_mallocs;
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

/* The linker's --wrap sends the product's calls to these names. */
#define WRAP(type, name, parameters) \
    type real_##name parameters __asm__("__real_" #name); \
    type wrapped_##name parameters __asm__("__wrap_" #name); \
    type wrapped_##name parameters

static bool malloc_fails(void)
{
    return !faults_are_paused && fault_strikes(FAULT_MALLOC);
}

static void *counted(void *memory)
{
    if (memory)
        live_mallocs++;
    return memory;
}

WRAP(void *, malloc, (size_t size))
{
    if (malloc_fails())
        return NULL;
    return counted(real_malloc(size));
}

WRAP(void *, calloc, (size_t count, size_t size))
{
    if (malloc_fails())
        return NULL;
    return counted(real_calloc(count, size));
}

WRAP(void *, reallocarray, (void *memory, size_t count, size_t size))
{
    if (malloc_fails())
        return NULL;
    if (!memory)
        live_mallocs++;
    return real_reallocarray(memory, count, size);
}

/* Its buffer is the caller's to free. */
WRAP(FILE *, open_memstream, (char **buffer, size_t *size))
{
    if (malloc_fails())
        return NULL;
    return counted(real_open_memstream(buffer, size));
}

WRAP(char *, strdup, (const char *text))
{
    if (malloc_fails())
        return NULL;
    return counted(real_strdup(text));
}

WRAP(void, free, (void *memory))
{
    if (memory)
        live_mallocs--;
    real_free(memory);
}

/* Only some builds of the daemon recount, and a seed must run the same in all. */
WRAP(const char *, ledger_check, (struct ledger * ledger))
{
    bool were_paused = faults_are_paused;
    faults_are_paused = true;
    const char *fault = real_ledger_check(ledger);
    faults_are_paused = were_paused;
    return fault;
}

void *own_resize(void *memory, size_t size)
{
    if (size == 0) {
        real_free(memory);
        return NULL;
    }
    void *resized = realloc(memory, size);
    EXPECT(resized);
    return resized;
}
