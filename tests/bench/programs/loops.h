/* The timed loops, which gpupool and its baselines share. Each answers with its times. */
#pragma once

#include "common/base.h"
#include "tests/bench/programs/worker.h"

/* About those of a request for statistics, and of its reply. */
enum { REQUEST_BYTES = 40, REPLY_BYTES = 128 };

typedef void action(void);

void time_each(action *act, uint64_t count);
/* With a pause after each, until the script interrupts. */
void time_paced(action *act, uint64_t pause_us);
/* For half a second from a time of the monotonic clock, so that many workers can run together. */
void time_spell(action *act, uint64_t start_ns);
void sleep_until(uint64_t time_ns);

/* Makes an action into a verb, whose argument is that of the loop. */
#define TIMED(act) \
    static void time_##act(uint64_t count) \
    { \
        time_each(act, count); \
    }
#define PACED(act) \
    static void pace_##act(uint64_t pause_us) \
    { \
        time_paced(act, pause_us); \
    }

/* This side's end of every copy. */
extern struct host {
    uint8_t *bytes;
    size_t size;
} host;

void host_prepare(size_t size);
/* Fails unless new contents survive the way there and back. */
void check_round_trip(action *write, action *read);
