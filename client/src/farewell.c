/* Ending all of a client's leases at once. */
#include <stdlib.h>

#include "client/src/client.h"

/* One server's part in ending all leases. */
struct farewell {
    struct rpc_channel *channel;
    uint64_t *ids;
    size_t left;
    PbReleaseLeaseRequest request;
    struct rpc_unary call;
    struct rpc_stream *stream;
};

static void collect_live(struct server *server, struct farewell *farewell)
{
    size_t count = 1;
    gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server)
        count++;
    farewell->channel = server->control;
    farewell->ids = calloc(count, sizeof *farewell->ids);
    LIST_FOREACH (lease, &server->leases, in_server) {
        if (lease->loss || !farewell->ids)
            continue;
        lease->loss = error_new(STATUS_LEASE_LOST, "the lease was released as the process exited");
        farewell->ids[farewell->left++] = lease->id;
    }
}

/* Where memory or the server fails, the leases are left to run out. */
void leases_end_all(gpupool_client *client, uint64_t timeout)
{
    client_lock(client);
    struct farewell *all = calloc(client->server_count + 1, sizeof *all);
    size_t count = all ? client->server_count : 0;
    for (size_t i = 0; i < count; i++)
        collect_live(client->servers[i], &all[i]);
    client_unlock(client);

    /* In rounds over all servers, so that hung ones cost one timeout in all. */
    for (bool is_busy = true; is_busy;) {
        is_busy = false;
        for (size_t i = 0; i < count; i++) {
            if (!all[i].left)
                continue;
            all[i].request = pb_release_lease_request();
            all[i].request.lease_id = all[i].ids[all[i].left - 1];
            all[i].call = UNARY(release_lease, &all[i].request, timeout);
            all[i].stream = rpc_call_begin(all[i].channel, &all[i].call);
        }
        for (size_t i = 0; i < count; i++) {
            if (!all[i].left)
                continue;
            gpupool_error *error = rpc_call_end(all[i].stream, &all[i].call, NULL);
            all[i].left = error ? 0 : all[i].left - 1;
            is_busy |= all[i].left > 0;
            error_free(error);
        }
    }
    for (size_t i = 0; i < count; i++)
        free(all[i].ids);
    free(all);
}
