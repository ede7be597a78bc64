/* Read: the next chunks are gathered from the devices while one is being sent. */
#pragma once

#include <sys/uio.h>

#include "server/node/range_cursor.h"

/* Both take the chunk, which is from malloc. They may be called under a lock. */
struct read_ops {
    /* Only one is on its way at a time. The callback comes later, and with no lock held. */
    void (*send)(void *call, struct iovec chunk, sent_callback *on_sent, void *state);
    /* Ends the call with the error, which it takes, or else with the last chunk, if there is one.
     */
    void (*finish)(void *call, gpupool_error *error, struct iovec last_chunk);
};

void node_read(const struct caller *caller, struct range_list ranges, const struct read_ops *ops);
