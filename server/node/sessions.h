/* The sessions in which clients make their changes, and the fences that end a call whose answer
 * never came. session.proto states the rules. */
#pragma once

#include <sys/uio.h>

#include "server/node/session_table.h"

gpupool_error *node_open_session(const struct caller *caller, uint64_t *out_id);

/* Whether this caller and its operation could be in any session. */
gpupool_error *session_check_caller(const struct caller *caller);

/* Lets a call that has passed that check into the session of its origin, before its request is
 * read. The adapter must then call session_end_call before it sends the answer. */
gpupool_error *session_begin_call(const struct caller *caller, struct session **out);
/* Takes the reply. A call that has failed has none. */
void session_end_call(struct session *session, struct kept_reply reply);

enum call_outcome { OUTCOME_RUNNING = 1, OUTCOME_SUCCEEDED, OUTCOME_FAILED, OUTCOME_FORGOTTEN };

struct fence_request {
    struct origin target;
    bool waits; /* For the call to end, if it is running. */
    /* The bytes are the fenced call's reply. */
    void (*add_outcome)(struct reply *reply, enum call_outcome outcome, struct iovec bytes);
};

void node_fence(const struct caller *caller, const struct fence_request *request);
