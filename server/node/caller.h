/* Who has made a call, and the little that an operation may ask of the transport it came by.
 *
 * There are two kinds of operation. One that returns an error is over when it returns, and the
 * adapter then answers the call. One that returns nothing ends the call itself, exactly once, at
 * once or later from any thread. It copies the caller and its arguments, but what those point to
 * must last until the call ends or the operation drops the request. */
#pragma once

#include "common/address.h"
#include "server/core/ledger.h"
#include "server/core/origin.h"
#include "server/core/receipts.h"
#include "server/node/operations.h"
#include "server/node/reply.h"
#include "server/trust/access.h"

struct node;

/* What an adapter provides. None of these blocks, and any thread may call them under any lock. */
struct transport {
    struct evidence_ops evidence;
    void (*describe_peer)(const void *call, char out[ADDRESS_BYTES]);

    /* Whether nobody will see the answer. */
    bool (*is_cancelled)(const void *call);
    /* Hurries a call to its end, as if its peer had gone. */
    void (*cancel)(void *call);

    /* The operation has copied all that it needs of the request, which may be megabytes. */
    void (*drop_request)(void *call);
    /* Or else this adds the request's memory to a total until it is freed, and gives the sum. */
    uint64_t (*count_request)(void *call, _Atomic uint64_t *total);

    /* Ends the call with the error, which it takes, or else with the reply, if any, whose bytes it
     * may take. The call has had its effect by now, so this must not fail for lack of memory. */
    void (*finish)(void *call, gpupool_error *error, struct reply *reply);
};

struct caller {
    struct node *node;
    enum operation operation;
    struct tenant *tenant; /* As of the call's admission. NULL for a caller without an identity. */
    enum role role;
    struct guest guest;
    struct origin origin;   /* Its session and epoch, if it has any. */
    bool is_part;           /* Of a copy that another call counts as a transfer. */
    uint64_t request_bytes; /* The memory that its request takes. */

    const struct transport *transport;
    void *call; /* The transport's. */
};

/* Tells an operation that a message of its stream has gone, or that the reader has. */
typedef void sent_callback(void *state, bool is_sent);

/* Whose leases, memory and names the caller may see and use. */
static inline struct scope caller_scope(const struct caller *caller)
{
    /* A caller without a tenant would otherwise be taken for one that may see them all. */
    INVARIANT(caller->tenant);
    if (caller->role == ROLE_ADMIN)
        return ALL_TENANTS;
    return (struct scope){caller->tenant, caller->guest.id};
}

/* A guest sees only the devices of its token's leases. */
static inline bool caller_sees_device(const struct caller *caller, size_t index)
{
    return !caller->guest.id || (caller->guest.devices >> index & 1);
}

/* For the receipt of a call that a client could neither repeat nor find by its origin. */
static inline struct call_key caller_key(const struct caller *caller)
{
    return (struct call_key){.tenant = caller->tenant, .origin = caller->origin};
}

static inline struct evidence caller_evidence(const struct caller *caller)
{
    return (struct evidence){&caller->transport->evidence, caller->call};
}

static inline bool caller_is_cancelled(const struct caller *caller)
{
    return caller->transport->is_cancelled(caller->call);
}

static inline void caller_drop_request(const struct caller *caller)
{
    caller->transport->drop_request(caller->call);
}

/* CANCELLED if nobody will see the answer. */
gpupool_error *caller_check_cancelled(const struct caller *caller);

/* Ends the call with the error, or else with the reply, and takes both. A NULL reply is an empty
 * one. */
void caller_finish(const struct caller *caller, gpupool_error *error, struct reply *reply);
