#include "tests/bench/programs/loops.h"

#include <string.h>
#include <time.h>
#include <unistd.h>

struct host host;

static uint64_t time_of(action *act)
{
    uint64_t began = monotonic_ns();
    act();
    return monotonic_ns() - began;
}

/* Printing between two calls would wake the script in the middle of the measure. */
static uint64_t times[1 << 20];

static void answer_times(uint64_t count)
{
    for (uint64_t i = 0; i < count; i++)
        answer(times[i]);
}

void time_each(action *act, uint64_t count)
{
    MUST(count <= COUNT_OF(times));
    for (uint64_t i = 0; i < count; i++)
        times[i] = time_of(act);
    answer_times(count);
}

void time_paced(action *act, uint64_t pause_us)
{
    uint64_t count = 0;
    for (; count < COUNT_OF(times) && !worker_is_interrupted(); usleep((useconds_t)pause_us))
        times[count++] = time_of(act);
    answer_times(count);
}

void sleep_until(uint64_t time_ns)
{
    struct timespec time = {(time_t)(time_ns / SECOND), (long)(time_ns % SECOND)};
    MUST(clock_nanosleep(CLOCK_MONOTONIC, TIMER_ABSTIME, &time, NULL) == 0);
}

void time_spell(action *act, uint64_t start_ns)
{
    uint64_t count = 0;
    sleep_until(start_ns);
    while (monotonic_ns() < start_ns + SECOND / 2) {
        MUST(count < COUNT_OF(times));
        times[count++] = time_of(act);
    }
    answer_times(count);
}

void host_prepare(size_t size)
{
    MUST(!host.bytes);
    host = (struct host){warm_memory(size), size};
}

void check_round_trip(action *write, action *read)
{
    uint64_t *words = (void *)host.bytes, first = monotonic_ns();
    size_t count = host.size / sizeof *words;
    for (size_t i = 0; i < count; i++)
        words[i] = first + i;
    write();
    memset(words, 0, host.size);
    read();
    for (size_t i = 0; i < count; i++)
        if (words[i] != first + i)
            fail("word %zu came back changed", i);
}
