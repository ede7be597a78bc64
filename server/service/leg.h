/* The bytes of one message of a Write or a Read, on their way to or from devices.
 *
 * A leg is in the queue or the hands of a worker of the device that its next piece is on. So it
 * needs no lock, and holds no thread and no pool memory while it waits. */
#pragma once

#include "server/service/route.h"

/* What a stream has in hand. The CPU stages one leg's bytes while the other's cross the bus. */
enum { LEGS_AT_ONCE = 2 };

struct leg {
    struct task task;
    struct rpc_call *call;
    struct route route;
    char *target;                 /* For a read. */
    struct parts source;          /* For a write. */
    _Atomic uint64_t *counted_on; /* A bit for each device whose counters have the call. */
    void (*on_end)(struct leg *leg, gpupool_error *error);
};

/* Its route has bytes left. A worker calls `on_end`. */
void leg_start(struct leg *leg);
