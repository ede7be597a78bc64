/* Scenarios that use libgpupool as a program would. tests/integration runs each by its name, with
 * GPUPOOL_SERVERS set, and does to the daemon what the scenario asks. */
#pragma once

#include <gpupool/clika_rt.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"

void register_scenario(const char *name, void (*run)(void));
#define SCENARIO(name) \
    static void name(void); \
    __attribute__((constructor)) static void register_##name(void) \
    { \
        register_scenario(#name, name); \
    } \
    static void name(void)

__attribute__((noreturn)) void scenario_fail(const char *file, int line, const char *text);
void expect_status(const char *file, int line, void *error, gpupool_status status,
                   const char *words);

#define CHECK(holds) ((holds) ? (void)0 : scenario_fail(__FILE__, __LINE__, #holds))
/* These take the errors of the library and of the table alike. */
#define OK(call) expect_status(__FILE__, __LINE__, call, GPUPOOL_OK, "")
#define FAILS(call, status, words) expect_status(__FILE__, __LINE__, call, GPUPOOL_##status, words)

#define WAIT_UNTIL(holds) \
    for (uint64_t deadline = monotonic_ns() + 30 * SECOND; !(holds); nap()) \
    CHECK(monotonic_ns() < deadline)
void nap(void);

/* Has the test carry out an action, and waits until it has. */
void ask(const char *action);

/* A client and a lease on its first device, which are released after the scenario. */
extern gpupool_client *client;
extern gpupool_lease *lease;
void connect_and_lease(void);

char *allocate(size_t size);
gpupool_memory_stats stats(void);
uint8_t *random_bytes(size_t size, uint64_t seed);
bool device_holds(const void *pointer, const void *expected, size_t size);
