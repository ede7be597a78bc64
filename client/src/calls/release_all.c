#include "client/src/calls/release_all.h"

#include <stdlib.h>

#include "client/src/calls/changes.h"
#include "client/src/calls/sessions.h"
#include "client/src/calls/transport/pending.h"

/* The release of a lease, or else the fence of a session. */
struct last_call {
    uint64_t lease_id;
    struct session session;
    bool may_have_leased; /* The call that is fenced asked for a lease. */
};

/* Those for one server. They are made from the end of the list. */
struct last_calls {
    struct server *server;
    struct last_call *calls;
    size_t left;
    PbReleaseLeaseRequest release;
    PbFenceRequest fence;
    struct rpc_unary call;
    struct pending_call pending;
};

static void collect(struct server *server, struct last_calls *last)
{
    INVARIANT(client_is_locked(server->client));
    size_t count = 1;
    gpupool_lease *lease;
    const struct change *change;
    LIST_FOREACH (lease, &server->leases, in_server)
        count++;
    TAILQ_FOREACH (change, &server->changes, in_server)
        count += 2;
    last->server = server;
    last->calls = calloc(count, sizeof *last->calls);
    if (!last->calls)
        return;

    TAILQ_FOREACH (change, &server->changes, in_server) {
        if (change_can_be_fenced(change))
            last->calls[last->left++] =
                (struct last_call){.session = change->session,
                                   .may_have_leased = change->targets.effect == EFFECT_ACQUIRE};
        if (change->is_owed && change->targets.effect == EFFECT_RELEASE)
            last->calls[last->left++].lease_id = change->targets.leases.items[0];
    }
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss || *lease->key)
            continue;
        lease->loss = error_new(STATUS_LEASE_LOST, "the lease was released as the process exited");
        last->calls[last->left++].lease_id = lease->id;
    }
}

static void begin_next(struct last_calls *last, uint64_t timeout)
{
    const struct last_call *next = &last->calls[last->left - 1];
    if (next->lease_id) {
        last->release = pb_release_lease_request();
        last->release.lease_id = next->lease_id;
        last->call = UNARY(release_lease, &last->release, timeout);
    } else {
        last->fence = session_fence_request(next->session);
        last->call = UNARY(fence, &last->fence, timeout);
    }
    last->pending =
        pending_call_begin(last->server, &last->call, monotonic_ns() + timeout, GAP_AWAITED_ONCE);
}

/* 0 if the fenced call got none, or one that is to last. */
static uint64_t lease_granted(const PbFenceResponse *fence)
{
    PbAcquireLeaseResponse *reply = NULL;
    if (fence->outcome == CALL_OUTCOME(SUCCEEDED))
        error_free(wire_unpack_flat(fence->reply.data, fence->reply.len,
                                    PB_TYPE(acquire_lease_response), &reply));
    uint64_t id = reply && reply->lease && !*reply->lease->key ? reply->lease->id : 0;
    wire_free(reply);
    return id;
}

static void end_next(struct last_calls *last)
{
    struct last_call *next = &last->calls[last->left - 1];
    PbFenceResponse *fence = NULL;
    gpupool_error *error = pending_call_end(&last->pending, next->may_have_leased ? &fence : NULL);
    uint64_t granted_id = 0;
    if (fence)
        granted_id = lease_granted(fence);
    if (granted_id)
        *next = (struct last_call){.lease_id = granted_id}; /* Its release comes next. */
    else if (error)
        last->left = 0;
    else
        SUBTRACT(last->left, 1);
    wire_free(fence);
    error_free(error);
}

/* Makes as many of the calls as are answered by `until`, and begins the next. */
static void advance(struct last_calls *last, uint64_t timeout, uint64_t until)
{
    while (last->left) {
        if (!pending_call_is_under_way(&last->pending))
            begin_next(last, timeout);
        if (!pending_call_wait(&last->pending, until))
            return;
        end_next(last);
    }
}

void release_all_leases(gpupool_client *client, uint64_t timeout)
{
    client_lock(client);
    struct last_calls *all = calloc(client->server_count + 1, sizeof *all);
    size_t count = all ? client->server_count : 0;
    for (size_t i = 0; i < count; i++)
        collect(client->servers[i], &all[i]);
    client_unlock(client);

    /* On all servers at once, so that hung ones cost one timeout in all. */
    for (struct last_calls *awaited = all; awaited < all + count;) {
        for (size_t i = 0; i < count; i++)
            advance(&all[i], timeout, monotonic_ns());
        advance(awaited, timeout, monotonic_ns() + PENDING_TURN);
        while (awaited < all + count && !awaited->left)
            awaited++;
    }
    for (size_t i = 0; i < count; i++)
        free(all[i].calls);
    free(all);
}
