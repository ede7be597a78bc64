/* The product's host memory: which mallocs fail, and which are live. */
#include <search.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/sim/sim.h"

uint64_t live_mallocs;
static void *live_tree;

bool malloc_fails(void)
{
    return fault_strikes(FAULT_MALLOC);
}

static int compare_addresses(const void *a, const void *b)
{
    return compare_u64((uintptr_t)a, (uintptr_t)b);
}

static void *counted(void *memory)
{
    EXPECT(memory && tsearch(memory, &live_tree, compare_addresses));
    live_mallocs++;
    return memory;
}

static void uncount(const void *memory)
{
    if (!memory)
        return;
    tdelete(memory, &live_tree, compare_addresses);
    live_mallocs--;
}

WRAP(void *, malloc, (size_t size))
{
    return malloc_fails() ? NULL : counted(real_malloc(size));
}

WRAP(void *, calloc, (size_t count, size_t size))
{
    return malloc_fails() ? NULL : counted(real_calloc(count, size));
}

WRAP(void *, reallocarray, (void *memory, size_t count, size_t size))
{
    if (malloc_fails())
        return NULL;
    uncount(memory);
    return counted(real_reallocarray(memory, count, size));
}

/* Its buffer is the caller's to free, which it does before any thread stops. */
WRAP(FILE *, open_memstream, (char **buffer, size_t *size))
{
    if (malloc_fails())
        return NULL;
    live_mallocs++;
    return real_open_memstream(buffer, size);
}

WRAP(char *, strdup, (const char *text))
{
    return malloc_fails() ? NULL : counted(real_strdup(text));
}

WRAP(void, free, (void *memory))
{
    uncount(memory);
    real_free(memory);
}

static void free_listed(void *memory)
{
    live_mallocs--;
    real_free(memory);
}

void mallocs_free_all(void)
{
    tdestroy(live_tree, free_listed);
    live_tree = NULL;
    EXPECT_EQUAL(live_mallocs, 0);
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
