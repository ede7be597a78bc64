#include "client/src/calls/renew.h"

#include <stdlib.h>

#include "client/src/base/background.h"
#include "client/src/base/ids.h"
#include "client/src/calls/transport/moves.h"
#include "client/src/calls/transport/retry.h"
#include "common/units.h"

#define MAX_RETRY_WAIT SECOND
enum { ROUND_TRIPS_TO_RECONNECT = 4 };

static bool is_among(uint64_t id, uint64_t *sorted, size_t count)
{
    return ids_find((struct ids){sorted, count}, id) != NULL;
}

static gpupool_error *describe_loss(const gpupool_lease *lease, uint64_t instance_id)
{
    const char *address = lease->server->address->text;
    uint64_t unrenewed_for = monotonic_ns() - lease->renewed_at;
    if (instance_id != lease->instance_id)
        return error_new(STATUS_LEASE_LOST,
                         "%s: the server restarted, so lease %" PRIu64 " and its memory are gone",
                         address, lease->id);
    /* A restart gives a fresh TTL, so the time alone does not show that it expired. */
    if (unrenewed_for >= lease->ttl && lease->server->missed_at > lease->renewed_at)
        return error_new(STATUS_LEASE_LOST,
                         "%s: lease %" PRIu64 " ended and its memory is gone: the server was out "
                         "of reach, and it was not renewed for %s; gpupool events may say more",
                         address, lease->id, format_duration(unrenewed_for).text);
    if (unrenewed_for >= lease->ttl)
        return error_new(STATUS_LEASE_LOST,
                         "%s: lease %" PRIu64 " expired and its memory is gone: its TTL is %s, and "
                         "it could not be renewed for %s",
                         address, lease->id, format_duration(lease->ttl).text,
                         format_duration(unrenewed_for).text);
    return error_new(STATUS_LEASE_LOST,
                     "%s: lease %" PRIu64 " was ended on the server, and its memory is gone",
                     address, lease->id);
}

/* Another daemon may have got the address of one that has moved. Its answer counts only once a
 * search has not found that one anywhere else. */
static gpupool_error *call_own_daemon(struct server *server, const struct rpc_unary *call,
                                      uint64_t deadline, PbRenewLeasesResponse **out)
{
    struct call_context context = {server, CHANNEL_RENEWAL, .deadline = deadline};
    for (struct retry retry = {0};;) {
        const struct address *address = server->address;
        PbRenewLeasesResponse *reply = NULL;
        TRY(retry_call(&context, call, &reply));
        gpupool_error *error = NULL;
        bool is_own = !server_may_move(server) || reply->instance_id == server->instance_id;
        if (!is_own) {
            error = error_new(STATUS_UNAVAILABLE, "%s: another daemon answers", address->text);
            is_own = retry_again(&retry, &context, &(struct rpc_attempt){0}, &error) &&
                     server->address == address;
        }
        if (is_own) {
            server_note_daemon(server, reply->instance_id, reply->has_vault);
            *out = reply;
            return NULL;
        }
        wire_free(reply);
        TRY(error);
    }
}

/* Renews the leases with these ids, which it sorts, and records the answer. */
static void renew(struct server *server, uint64_t *ids, size_t count, uint64_t timeout)
{
    PbRenewLeasesRequest request = pb_renew_leases_request();
    PbRenewLeasesResponse *reply = NULL;
    ids_sort((struct ids){ids, count});
    request.lease_ids = ids;
    request.n_lease_ids = count;
    uint64_t asked_at = monotonic_ns();
    gpupool_error *error = call_own_daemon(server, &UNARY(renew_leases, &request, timeout),
                                           asked_at + timeout, &reply);
    uint64_t elapsed = monotonic_ns() - asked_at;
    if (reply)
        ids_sort((struct ids){reply->lost_lease_ids, reply->n_lost_lease_ids});

    gpupool_lease *lease;
    client_lock(server->client);
    if (reply && server->missed_at < asked_at)
        server->least_renewal_timeout = ROUND_TRIPS_TO_RECONNECT * elapsed;
    else if (error_is(error, STATUS_DEADLINE_EXCEEDED))
        server->least_renewal_timeout = 2 * elapsed;
    error_free(error);
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss || !is_among(lease->id, ids, count))
            continue;
        if (!reply) {
            lease->renew_at = asked_at + min_u64(lease->ttl / 12, MAX_RETRY_WAIT);
        } else if (is_among(lease->id, reply->lost_lease_ids, reply->n_lost_lease_ids)) {
            lease->loss = describe_loss(lease, reply->instance_id);
        } else {
            lease->renewed_at = asked_at;
            lease->renew_at = asked_at + lease->ttl / 3;
        }
    }
    client_unlock(server->client);
    wire_free(reply);
}

/* What the thread does next: one call, or with no ids a wait. */
struct renewal_batch {
    uint64_t ids[MAX_BATCH_ITEMS];
    size_t count;
    uint64_t timeout;
    uint64_t next_due_at;
};

static void add_to_batch(struct renewal_batch *batch, const gpupool_lease *lease)
{
    if (batch->count < MAX_BATCH_ITEMS)
        batch->ids[batch->count++] = lease->id;
}

static void plan_batch(const struct server *server, struct renewal_batch *batch)
{
    uint64_t now = monotonic_ns();
    batch->count = 0;
    batch->timeout = server->client->timeout;
    batch->next_due_at = now + HOUR;
    const gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss)
            continue;
        /* Every lease's TTL bounds the timeout, since a long wait for one would starve another. But
         * a wait shorter than the link needs would never succeed, and starve them all. */
        batch->timeout =
            min_u64(batch->timeout, max_u64(lease->ttl / 6, server->least_renewal_timeout));
        batch->next_due_at = min_u64(batch->next_due_at, lease->renew_at);
        if (lease->renew_at <= now)
            add_to_batch(batch, lease);
    }
    if (batch->count == 0)
        return;

    /* Taking along those that will soon be due gathers many leases into few calls. */
    LIST_FOREACH (lease, &server->leases, in_server)
        if (!lease->loss && lease->renew_at > now && lease->renew_at <= now + lease->ttl / 6)
            add_to_batch(batch, lease);
}

static void *run_renewals(void *argument)
{
    struct server *server = argument;
    struct renewal_batch batch;
    client_lock(server->client);
    while (background_goes_on(&server->renewal_thread, server)) {
        plan_batch(server, &batch);
        if (batch.count == 0) {
            background_wait(&server->renewal_thread, server, batch.next_due_at);
            continue;
        }
        client_unlock(server->client);
        renew(server, batch.ids, batch.count, batch.timeout);
        client_lock(server->client);
    }
    client_unlock(server->client);
    return NULL;
}

gpupool_error *renew_start(gpupool_lease *lease)
{
    struct server *server = lease->server;
    lease->renew_at = lease->renewed_at + lease->ttl / 3;
    TRY(background_start(&server->renewal_thread, run_renewals, server));
    background_wake_by(&server->renewal_thread, lease->renew_at);
    return NULL;
}

gpupool_error *explain_lost_lease(struct server *server, const uint64_t *lease_ids, size_t count,
                                  gpupool_error *error)
{
    if (!error_is(error, STATUS_LEASE_LOST))
        return error;
    uint64_t *ids = calloc(count, sizeof *ids);
    if (!ids)
        return error;
    memcpy(ids, lease_ids, count * sizeof *ids);
    renew(server, ids, count, server->client->timeout);

    gpupool_lease *lease;
    client_lock(server->client);
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss && is_among(lease->id, ids, count)) {
            error_free(error);
            error = error_copy(lease->loss);
            break;
        }
    }
    client_unlock(server->client);
    free(ids);
    return error;
}
