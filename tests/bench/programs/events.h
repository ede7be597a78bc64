/* A trace as tests/bench/harness/traces.py packs it. It ends with nothing live. */
#pragma once

#include <stdint.h>

#define EVENT_ALIGNMENT 256

struct event {
    uint64_t slot; /* Less than the number of events. A freed block's slot is used again. */
    uint64_t size; /* A multiple of the alignment, or 0 for a free. */
};
