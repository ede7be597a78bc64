/* Finishes, in the background, the calls whose answer never came, so that they leak nothing. */
#include <stdlib.h>

#include "client/src/holds.h"

#define RETRY_WAIT (250 * MILLISECOND)

/* A program that keeps calling a dead server must not grow without bound. The earliest calls are
 * the ones that may have arrived, so later ones are dropped. */
enum { MAX_UNDO_CHORES = 1024 };

struct chore {
    struct rpc_unary call;          /* It owns the request. */
    struct unanswered_free pending; /* If it is a Free. */
    STAILQ_ENTRY(chore) in_server;
};

static bool creates(const struct rpc_unary *call)
{
    return call->reply_type == PB_TYPE(allocate_response) ||
           call->reply_type == PB_TYPE(acquire_lease_response);
}

/* A call that ends something is wanted until it is done, whatever refuses it meanwhile. */
static bool needs_repeat(const struct rpc_unary *call, const gpupool_error *error)
{
    bool is_put_off =
        error_is(error, STATUS_UNAUTHENTICATED) || error_is(error, STATUS_PERMISSION_DENIED) ||
        error_is(error, STATUS_LIMIT_EXCEEDED) || error_is(error, STATUS_OUT_OF_HOST_MEMORY);
    return error_is_transport(error) || (is_put_off && !creates(call));
}

static void chore_free(struct server *server, struct chore *chore)
{
    if (chore->pending.request)
        free_end(server, &chore->pending);
    wire_free((void *)chore->call.request);
    free(chore);
}

/* What frees goes first, so that repeated calls never hold more than one's worth of memory. */
static void enqueue(struct server *server, struct chore *chore)
{
    if (creates(&chore->call))
        STAILQ_INSERT_TAIL(&server->chores, chore, in_server);
    else
        STAILQ_INSERT_HEAD(&server->chores, chore, in_server);
}

static void *tidy(void *argument)
{
    struct server *server = argument;
    gpupool_client *client = server->client;
    client_lock(client);
    for (uint64_t retry_at = 0; background_goes_on(&server->janitor, server);) {
        uint64_t now = monotonic_ns(), frees_at = frees_next_look(server, now);
        struct chore *chore = STAILQ_FIRST(&server->chores);
        server->janitor_wakes_at = min_u64(frees_at, chore ? retry_at : now + HOUR);
        if (now < server->janitor_wakes_at) {
            background_wait(&server->janitor, client, server->janitor_wakes_at);
            continue;
        }
        if (!chore || frees_at <= now) {
            client_unlock(client);
            error_free(frees_flush(server));
            client_lock(client);
            continue;
        }
        STAILQ_REMOVE_HEAD(&server->chores, in_server);
        client_unlock(client);
        ProtobufCMessage *reply = NULL;
        gpupool_error *error = rpc_call(server->control, &chore->call, &reply);
        bool is_done = !needs_repeat(&chore->call, error);
        if (reply)
            janitor_undo(server, chore->call.request, reply);
        wire_free(reply);
        error_free(error);

        client_lock(client);
        if (is_done) {
            server->undo_count -= creates(&chore->call);
            chore_free(server, chore);
        } else {
            enqueue(server, chore);
            retry_at = monotonic_ns() + RETRY_WAIT;
        }
    }
    client_unlock(client);
    return NULL;
}

gpupool_error *janitor_wake_by(struct server *server, uint64_t time)
{
    if (server->janitor.is_running && !server->janitor.has_ended &&
        server->janitor_wakes_at <= time)
        return NULL;
    return background_start(&server->janitor, tidy, server);
}

/* Without host memory the chore is lost, and the memory stays until its lease ends. */
static void add_chore(struct server *server, const struct rpc_unary *call)
{
    struct chore *chore = calloc(1, sizeof *chore);
    if (!chore)
        return;
    const ProtobufCMessage *request = call->request;
    struct rpc_buffer packed = rpc_buffer_pack(request);
    chore->call = *call;
    chore->call.request = NULL;
    error_free(rpc_buffer_unpack(&packed, request->descriptor, (void *)&chore->call.request));
    rpc_buffer_clear(&packed);

    client_lock(server->client);
    if (chore->call.request && !server->client->is_closing &&
        (!creates(call) || server->undo_count < MAX_UNDO_CHORES)) {
        enqueue(server, chore);
        server->undo_count += creates(call);
        if (request->descriptor == PB_TYPE(free_request)) {
            chore->pending.request = chore->call.request;
            free_begin(server, &chore->pending);
        }
        error_free(background_start(&server->janitor, tidy, server));
    } else {
        chore_free(server, chore);
    }
    client_unlock(server->client);
}

gpupool_error *janitor_call(struct server *server, const struct rpc_unary *call, void *out)
{
    bool may_have_arrived = false;
    struct rpc_unary watched = *call;
    watched.may_have_arrived = &may_have_arrived;
    gpupool_error *error = rpc_call(server->control, &watched, out);
    bool lacks_answer = needs_repeat(call, error) || error_is(error, STATUS_OUT_OF_HOST_MEMORY);
    if (lacks_answer && (may_have_arrived || !creates(call)))
        add_chore(server, call);
    return error;
}

gpupool_error *tidy_call(struct server *server, const struct rpc_unary *call, void *out)
{
    gpupool_error *error = frees_flush(server);
    if (error && !creates(call))
        add_chore(server, call);
    return error ? error : janitor_call(server, call, out);
}

void janitor_undo(struct server *server, const void *request, const void *reply)
{
    const ProtobufCMessageDescriptor *type = ((const ProtobufCMessage *)reply)->descriptor;
    uint64_t timeout = server->client->timeout;
    if (type == PB_TYPE(allocate_response)) {
        const PbAllocateResponse *allocated = reply;
        PbFreeRequest undo = pb_free_request();
        undo.lease_id = ((const PbAllocateRequest *)request)->lease_id;
        undo.allocation_ids = allocated->allocation_ids;
        undo.n_allocation_ids = min_u64(allocated->n_allocation_ids, MAX_BATCH_ITEMS);
        add_chore(server, &UNARY(free, &undo, timeout));
    } else if (type == PB_TYPE(acquire_lease_response)) {
        const PbLease *lease = ((const PbAcquireLeaseResponse *)reply)->lease;
        PbReleaseLeaseRequest undo = pb_release_lease_request();
        undo.lease_id = lease ? lease->id : 0;
        add_chore(server, &UNARY(release_lease, &undo, timeout));
    }
}

void janitor_drop_chores(struct server *server)
{
    for (struct chore *chore; (chore = STAILQ_FIRST(&server->chores)); chore_free(server, chore))
        STAILQ_REMOVE_HEAD(&server->chores, in_server);
}
