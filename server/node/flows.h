/* A flow is a Write, a Read or a stream of values, whose adapter copies the bytes itself, from or
 * to its connection, as far as that allows without waiting. So no message has to be buffered.
 *
 * Host memory is pinned for one such copy, and the bytes go straight to or from it. For a GPU they
 * pass through two stages: the adapter works on one while a worker moves the other across the bus.
 * Either way, no pool memory waits for the client.
 *
 * All of this is for one thread of the adapter's. */
#pragma once

#include "server/node/chunk.h"
#include "server/node/value_streams.h"

struct flow_request {
    struct range_list ranges;    /* It has these, */
    struct value_stream *values; /* or else this, which is open and stays the adapter's. */
    enum range_use use;
    /* Called once the device has done with a stage, or found a put room. Then call flow_resume. */
    void (*on_device_done)(void *call);
};

struct stage {
    struct chunk chunk;
    struct flow *flow;
    struct iovec bytes;   /* Its buffer, and the size of the chunk that is in it or due. */
    size_t moved_bytes;   /* By the adapter. */
    gpupool_error *error; /* The worker's. */
};

struct flow {
    /* The adapter may read these. */
    uint64_t left_bytes; /* Those that it has yet to move. */
    uint64_t landed_bytes;
    gpupool_error *error; /* Once there is one, no more bytes move. */
    bool is_at_device;    /* A worker has a stage, or the device is finding a put room. */

    const struct caller *caller;
    struct flow_request request;
    struct range_cursor rest; /* What has neither been moved in place, nor given a stage. */
    uint64_t unstaged_bytes;
    _Atomic uint64_t counted_on;
    struct device *staging_device; /* NULL if the bytes move in place. */
    size_t buffer_bytes;
    struct stage stages[2], *near, *far; /* The adapter's, and the device's. */
};

/* It checks and copies the ranges. The caller must last until the end. */
void flow_begin(struct flow *flow, const struct caller *caller, const struct flow_request *request);

/* Whether the mover would be asked for anything: there is no error, and the device keeps up. */
bool flow_can_move(struct flow *flow);

/* Only if it can. Lets the mover copy up to `most_bytes`, and returns how many that did. */
size_t flow_move(struct flow *flow, size_t most_bytes, struct byte_mover mover);

void flow_resume(struct flow *flow);

/* At any time when it is not at the device. After it no byte lands. Returns its error. */
gpupool_error *flow_end(struct flow *flow);
