/* Reads a recorded workload. In its text "a ID BYTES" allocates, "f ID" frees, and "#" starts a
 * comment. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

struct trace_event {
    bool is_free;
    size_t block; /* The allocations are numbered from 0, in order. */
    uint64_t size_bytes;
    size_t line;
};

struct trace {
    struct trace_event *events;
    size_t event_count, block_count;
    uint64_t peak_live_bytes;
};

/* Reads and checks the whole file; "-" is stdin. The caller frees `events`, after an error too. */
gpupool_error *trace_load(const char *path, struct trace *out);
