/* Keeps a free from undoing a hold.
 *
 * The server has one hold for each lease and allocation. So if a lease lets go of an allocation
 * while it asks to hold it again, the free may land last, and the asking must be repeated. */
#pragma once

#include "client/src/client.h"

/* A Free that has not been answered. Both functions need the lock. */
struct unanswered_free {
    const PbFreeRequest *request;
    LIST_ENTRY(unanswered_free) in_server;
};
void free_begin(struct server *server, struct unanswered_free *pending);
void free_end(struct server *server, struct unanswered_free *pending);

/* Without the lock: sends one that has begun, and ends it. */
gpupool_error *free_send(struct server *server, struct unanswered_free *pending);

/* One call that makes a lease a holder, from before it is sent until its blocks are made. */
struct attempt {
    gpupool_lease *lease; /* The caller sets this, and zeroes the rest. */
    uint64_t *freed_ids;
    size_t freed_count, capacity;
    bool is_overtaken;
    uint64_t deadline;
    LIST_ENTRY(attempt) in_server;
};
void attempt_begin(struct attempt *attempt);

/* With the lock held. It fails if a free of one of them may have landed after the call. */
gpupool_error *attempt_check(struct attempt *attempt, PbAllocation *const *allocations,
                             size_t count);

/* True if the call is to be made again, and then it has taken the error. */
bool attempt_end(struct attempt *attempt, gpupool_error *error);
