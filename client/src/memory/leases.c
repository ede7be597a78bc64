#include "client/src/memory/leases.h"

#include <stdlib.h>
#include <string.h>

#include "client/src/base/drafts.h"
#include "client/src/calls/call.h"
#include "client/src/calls/frees.h"
#include "client/src/calls/renew.h"
#include "client/src/memory/blocks.h"
#include "common/text.h"

void lease_destroy(gpupool_lease *lease)
{
    gpupool_client *client = lease->server->client;
    INVARIANT(client_is_locked(client));
    INVARIANT(LIST_EMPTY(&lease->claims));
    struct mappings mappings = {NULL};
    for (struct block *block = LIST_FIRST(&lease->blocks), *next; block; block = next) {
        next = LIST_NEXT(block, in_lease);
        struct mapping *mapping = block_drop(block);
        if (mapping)
            SLIST_INSERT_HEAD(&mappings, mapping, in_list);
    }
    frees_forget(lease->server, lease->id);
    drafts_clear(lease);
    LIST_REMOVE(lease, in_server);
    error_free(lease->loss);
    free(lease);
    if (SLIST_EMPTY(&mappings))
        return;

    /* Unmapping waits for the GPU, which must not hold up the renewals of other leases. */
    client_unlock(client);
    mappings_close_all(&mappings);
    client_lock(client);
}

/* Two handles would each free the other's blocks. */
static gpupool_error *require_no_handle(const struct server *server, const PbLease *adopted)
{
    const gpupool_lease *lease;
    LIST_FOREACH (lease, &server->leases, in_server)
        if (lease->id == adopted->id && !lease->loss)
            return error_new(STATUS_WRONG_STATE, "this client already has the lease \"%s\"",
                             text_escaped(adopted->key).text);
    return NULL;
}

/* It takes the handle. */
static gpupool_error *add_handle(gpupool_lease *lease, const PbLease *granted)
{
    gpupool_error *error = *lease->key ? require_no_handle(lease->server, granted) : NULL;
    if (error) {
        free(lease);
        return error;
    }
    LIST_INSERT_HEAD(&lease->server->leases, lease, in_server);
    error = renew_start(lease);
    if (error)
        lease_destroy(lease);
    return error;
}

gpupool_error *lease_adopt(struct server *server, size_t device,
                           const PbAcquireLeaseResponse *reply, uint64_t asked_at,
                           gpupool_lease **out)
{
    uint64_t ttl = reply->lease ? PB_NANOSECONDS(reply->lease->ttl) : 0;
    if (ttl < MIN_TTL || ttl == UINT64_MAX)
        return bad_reply(server, "has no usable lease");
    size_t key_bytes = strlen(reply->lease->key) + 1;
    gpupool_lease *lease = malloc(sizeof *lease + key_bytes);
    if (!lease)
        return error_no_memory();
    *lease = (gpupool_lease){.server = server,
                             .device = device,
                             .id = reply->lease->id,
                             .instance_id = reply->instance_id,
                             .ttl = ttl,
                             .renewed_at = asked_at};
    memcpy(lease->key, reply->lease->key, key_bytes);
    server_note_daemon(server, reply->instance_id, reply->has_vault);
    client_lock(server->client);
    gpupool_error *error = add_handle(lease, reply->lease);
    if (!error)
        *out = lease;
    client_unlock(server->client);
    return error;
}

gpupool_error *lease_check(const gpupool_lease *lease)
{
    gpupool_error *error = NULL;
    client_lock(lease->server->client);
    if (lease->loss)
        error = error_copy(lease->loss);
    client_unlock(lease->server->client);
    return error;
}

static void mark_ended(gpupool_lease *lease)
{
    frees_forget(lease->server, lease->id);
    if (!lease->loss)
        lease->loss = error_new(STATUS_LEASE_LOST, "the lease was ended by this process");
}

/* `retire` runs with the lock held, before the server hears of the end. */
static gpupool_error *give_back(gpupool_lease *lease, void (*retire)(gpupool_lease *))
{
    struct server *server = lease->server;
    struct targets targets = {EFFECT_RELEASE, .leases = {&lease->id, 1}};
    struct change *change = NULL;
    gpupool_error *error = NULL;
    client_lock(server->client);
    if (!lease->loss)
        error = change_begin(server, &targets, &change);
    retire(lease);
    client_unlock(server->client);
    if (!change)
        return error;
    return server_give_up(server, change);
}

gpupool_error *lease_release(gpupool_lease *lease)
{
    mappings_finish_closing();
    return give_back(lease, lease_destroy);
}

gpupool_error *lease_end(gpupool_lease *lease)
{
    return give_back(lease, mark_ended);
}

gpupool_error *lease_detach(gpupool_lease *lease)
{
    struct server *server = lease->server;
    if (!*lease->key)
        return error_new(STATUS_WRONG_STATE,
                         "the lease has no key, so nobody could adopt it; release it instead");
    mappings_finish_closing();
    /* If that fails they are owed, and so still reach the server. */
    error_free(server_flush_frees(server));
    client_lock(server->client);
    lease_destroy(lease);
    client_unlock(server->client);
    return NULL;
}
