/* The one scheduler of the pieces of writes, reads, fills and copies.
 *
 * A transfer is in the queue or the hands of a worker of the device that its next piece is on, and
 * queues again after each piece. So it needs no lock, it holds no thread and no pool memory while
 * it waits, and long transfers take turns with short ones. */
#pragma once

#include "server/node/range_cursor.h"

struct transfer {
    struct task task;
    const struct caller *caller;
    /* Where the next piece is. The transfer is over when this has no bytes left. */
    const struct range_cursor *cursor;
    /* Moves a piece on that device, and steps the cursor. It may change the two fields here. */
    gpupool_error *(*move_piece)(struct transfer *transfer, struct device *device);
    /* Called by a worker, and takes the error. A cancelled call ends before its next piece. */
    void (*on_end)(struct transfer *transfer, gpupool_error *error);
};

/* The cursor must have bytes left. */
void transfer_start(struct transfer *transfer);
