#include "server/node/caller.h"

#include <stdlib.h>

#include "server/node/node.h"

gpupool_error *caller_check_cancelled(const struct caller *caller)
{
    if (caller_is_cancelled(caller))
        return error_new(STATUS_CANCELLED, "the call was cancelled");
    return NULL;
}

void caller_finish(const struct caller *caller, gpupool_error *error, struct reply *reply)
{
    INVARIANT(!node_has_device_locked(caller->node));
    struct reply empty = {0};
    if (!reply)
        reply = &empty;
    if (!error && reply->lacks_memory)
        error = error_no_memory();
    caller->transport->finish(caller->call, error, reply);
    free(reply->bytes);
}
