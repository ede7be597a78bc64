/* Renews one server's leases in the background. Only the server's answer makes a lease lost. */
#include <stdlib.h>

#include "client/src/client.h"
#include "common/units.h"

#define MAX_RETRY_WAIT SECOND
enum { ROUND_TRIPS_TO_RECONNECT = 4 };

static int compare_ids(const void *a, const void *b)
{
    return compare_u64(*(const uint64_t *)a, *(const uint64_t *)b);
}

static bool is_among(uint64_t id, const uint64_t *sorted, size_t count)
{
    return count && bsearch(&id, sorted, count, sizeof id, compare_ids);
}

static gpupool_error *describe_loss(const gpupool_lease *lease, uint64_t instance_id)
{
    const char *address = lease->server->address.text;
    uint64_t silence = monotonic_ns() - lease->renewed_at;
    if (instance_id != lease->instance_id)
        return error_new(STATUS_LEASE_LOST,
                         "%s: the server restarted, so lease %" PRIu64 " and its memory are gone",
                         address, lease->id);
    if (silence >= lease->ttl)
        return error_new(STATUS_LEASE_LOST,
                         "%s: lease %" PRIu64 " expired and its memory is gone: its TTL is %s, and "
                         "it could not be renewed for %s",
                         address, lease->id, format_duration(lease->ttl).text,
                         format_duration(silence).text);
    return error_new(STATUS_LEASE_LOST,
                     "%s: lease %" PRIu64 " was ended on the server, and its memory is gone",
                     address, lease->id);
}

/* Renews the leases with these ids, which it sorts, and books the answer. */
static void renew(struct server *server, uint64_t *ids, size_t count, uint64_t timeout)
{
    PbRenewLeasesRequest request = pb_renew_leases_request();
    PbRenewLeasesResponse *reply = NULL;
    qsort(ids, count, sizeof *ids, compare_ids);
    request.lease_ids = ids;
    request.n_lease_ids = count;
    uint64_t asked_at = monotonic_ns();
    gpupool_error *error =
        rpc_call(server->renewal, &UNARY(renew_leases, &request, timeout), &reply);
    uint64_t elapsed = monotonic_ns() - asked_at;
    if (reply && reply->n_lost_lease_ids)
        qsort(reply->lost_lease_ids, reply->n_lost_lease_ids, sizeof *ids, compare_ids);

    gpupool_lease *lease;
    client_lock(server->client);
    if (reply || error_is(error, STATUS_DEADLINE_EXCEEDED))
        server->link_patience = (reply ? ROUND_TRIPS_TO_RECONNECT : 2) * elapsed;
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

struct round {
    uint64_t ids[MAX_BATCH_ITEMS];
    size_t count;
    uint64_t timeout;
};

/* Adds the leases that are overdue or, with `early`, those that soon will be. */
static void gather(struct server *server, uint64_t now, bool early, struct round *round)
{
    gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss)
            continue;
        /* By every lease's TTL: a long wait for one would starve another. But a wait shorter than
         * the link needs would never succeed, and starve them all. */
        round->timeout = min_u64(round->timeout, max_u64(lease->ttl / 6, server->link_patience));
        server->keeper_wakes_at = min_u64(server->keeper_wakes_at, lease->renew_at);
        bool is_due = lease->renew_at <= now;
        bool is_wanted = early ? !is_due && lease->renew_at <= now + lease->ttl / 6 : is_due;
        if (is_wanted && round->count < MAX_BATCH_ITEMS)
            round->ids[round->count++] = lease->id;
    }
}

static void *keep(void *argument)
{
    struct server *server = argument;
    gpupool_client *client = server->client;
    struct round round;
    client_lock(client);
    while (background_goes_on(&server->keeper, server)) {
        uint64_t now = monotonic_ns();
        round.count = 0;
        round.timeout = client->timeout;
        server->keeper_wakes_at = now + HOUR;
        gather(server, now, false, &round);
        if (round.count == 0) {
            background_wait(&server->keeper, client, server->keeper_wakes_at);
            continue;
        }
        /* Taking these along gathers many leases into few calls. */
        gather(server, now, true, &round);
        client_unlock(client);
        renew(server, round.ids, round.count, round.timeout);
        client_lock(client);
    }
    client_unlock(client);
    return NULL;
}

gpupool_error *keeper_watch(gpupool_lease *lease)
{
    struct server *server = lease->server;
    lease->renew_at = lease->renewed_at + lease->ttl / 3;
    if (server->keeper.is_running && !server->keeper.has_ended &&
        server->keeper_wakes_at <= lease->renew_at)
        return NULL;
    return background_start(&server->keeper, keep, server);
}

gpupool_error *keeper_explain(struct server *server, const uint64_t *lease_ids, size_t count,
                              gpupool_error *error)
{
    if (!error_is(error, STATUS_LEASE_LOST))
        return error;
    uint64_t *ids = calloc(count, sizeof *ids);
    if (!ids)
        return error;
    renew(server, memcpy(ids, lease_ids, count * sizeof *ids), count, server->client->timeout);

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
