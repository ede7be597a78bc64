/* Makes a call with a request_id take effect once, however often it arrives. */
#pragma once

#include "server/service/reply.h"

/* Makes a repeat's reply from its arguments and what was remembered of the original's. */
typedef void once_recall(struct rpc_call *call, const void *arguments, const void *memo,
                         struct reply *reply);

/* True if the handler should go on, and end with once_finish. Otherwise the call is answered here,
 * now or when the original is. *out is NULL for a call without an id. */
bool once_begin(struct rpc_call *call, const char *request_id, const void *arguments,
                once_recall *recall, struct request **out);

/* Answers the call and its duplicates. It takes the error, the reply and the memo, which only a
 * call with an id and a `recall` has. It remembers the memo, or else the reply. */
void once_finish(struct rpc_call *call, struct request *request, gpupool_error *error,
                 struct reply *reply, struct iovec memo);
