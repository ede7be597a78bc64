/* Opening, sealing and deleting names. */
#include <stdlib.h>
#include <string.h>

#include "client/src/api/enter.h"
#include "client/src/base/drafts.h"
#include "client/src/base/encode.h"
#include "client/src/base/struct_size.h"
#include "client/src/calls/call.h"
#include "client/src/calls/renew.h"
#include "client/src/fleet/ordinals.h"
#include "client/src/memory/allocate.h"
#include "client/src/memory/blocks.h"
#include "client/src/memory/leases.h"
#include "client/src/memory/map_socket.h"

/* Its pointers are still to be filled in. NULL without memory. */
static gpupool_contents *contents_new(const PbOpenNameResponse *reply)
{
    size_t count = reply->n_allocations;
    gpupool_contents *contents =
        malloc(sizeof *contents + count * (sizeof(void *) + sizeof(size_t)) + reply->metadata.len);
    if (!contents)
        return NULL;
    void **pointers = (void *)(contents + 1);
    size_t *sizes = (void *)(pointers + count);
    *contents = (gpupool_contents){sizeof *contents, reply->writer != 0, pointers, sizes, count,
                                   sizes + count,    reply->metadata.len};
    for (size_t i = 0; i < count; i++)
        sizes[i] = reply->allocations[i]->size_bytes;
    if (reply->metadata.len)
        memcpy(sizes + count, reply->metadata.data, reply->metadata.len);
    return contents;
}

static gpupool_error *note_draft(gpupool_lease *lease, const char *name)
{
    client_lock(lease->server->client);
    gpupool_error *error = drafts_add(lease, name);
    client_unlock(lease->server->client);
    return error;
}

static void forget_draft(gpupool_lease *lease, const char *name)
{
    client_lock(lease->server->client);
    drafts_remove(lease, name);
    client_unlock(lease->server->client);
}

/* A long wait is made of many short calls, and the first does not wait at all. So a server that has
 * hung is noticed within the timeout, and one that hangs meanwhile not much later. */
static gpupool_error *await_name(gpupool_lease *lease, PbOpenNameRequest request, uint64_t wait,
                                 PbOpenNameResponse **out)
{
    struct server *server = lease->server;
    uint64_t timeout = server->client->timeout, deadline = add_ceiling(monotonic_ns(), wait);
    PbDuration max_wait;
    request.max_wait = &max_wait;
    /* To the server, 0 would mean no end. */
    for (uint64_t turn = 1;;) {
        max_wait = pb_duration(turn);
        gpupool_error *error =
            server_call(server, &UNARY(open_name, &request, timeout + turn - 1), out);
        if (request.mode <= OPEN_MODE(FAIL) || !error_is(error, STATUS_NOT_FOUND))
            return explain_lost_lease(server, &lease->id, 1, error);
        turn = min_u64(subtract_floor(deadline, monotonic_ns()), timeout / 4);
        if (turn == 0)
            return error_restate(error, STATUS_DEADLINE_EXCEEDED, "the wait is over");
        error_free(error);
    }
}

gpupool_error *gpupool_name_open(gpupool_lease *lease, const char *name,
                                 const gpupool_open_options *options, gpupool_contents **out)
{
    ENTER(lease, name && out);
    gpupool_open_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    TRY(lease_check(lease));
    if (settings.mapped)
        TRY(map_socket_require_local(lease->server));

    PbOpenNameRequest request = pb_open_name_request();
    request.lease_id = lease->id;
    request.name = (char *)name;
    request.mode = (Gpupool__V1__OpenMode)min_u64(settings.mode, INT32_MAX);
    uint64_t wait = milliseconds_or(settings.wait_ms, lease->server->client->timeout);

    PbOpenNameResponse *reply = NULL;
    uint64_t ended_frees = lease->server->ended_frees;
    TRY(await_name(lease, request, wait, &reply));
    gpupool_contents *contents = contents_new(reply);
    gpupool_error *error = NULL;
    if (!contents)
        error = error_no_memory();
    else if (reply->writer)
        error = note_draft(lease, name);
    if (error)
        server_undo(lease->server, &request, reply);
    else if (reply->n_allocations)
        error = blocks_adopt_held(lease, reply->allocations, reply->n_allocations, settings.mapped,
                                  ended_frees, (void **)contents->pointers);
    wire_free(reply);
    if (error)
        free(contents);
    else
        *out = contents;
    return error;
}

void gpupool_contents_free(gpupool_contents *contents)
{
    free(contents);
}

/* The blocks that are being sealed. Each has one more count, so that it stays meanwhile. */
struct sealing {
    size_t count;
    struct block *blocks[MAX_BATCH_ITEMS];
    uint64_t ids[MAX_BATCH_ITEMS];
    bool was_writable[MAX_BATCH_ITEMS];
};

static gpupool_error *add_to_sealing(gpupool_lease *lease, const void *pointer,
                                     struct sealing *sealing)
{
    INVARIANT(client_is_locked(lease->server->client));
    INVARIANT(sealing->count < MAX_BATCH_ITEMS);
    struct block *block = NULL;
    TRY(pointers_require_inside(&lease->server->client->pointers, pointer, &block));
    if (block->lease != lease || pointer != block_pointer(block))
        return error_new(STATUS_INVALID_POINTER,
                         "%p is not the start of an allocation of this lease", pointer);
    block->count++;
    block->may_be_shared = true;
    sealing->was_writable[sealing->count] = block->mapping && !block->is_sealed;
    sealing->ids[sealing->count] = block->allocation_id;
    sealing->blocks[sealing->count++] = block;
    return NULL;
}

static gpupool_error *protect_all(const struct sealing *sealing, bool is_writable)
{
    gpupool_error *error = NULL;
    for (size_t i = 0; i < sealing->count; i++)
        if (sealing->was_writable[i])
            error = error_first(error, mapping_protect(sealing->blocks[i]->mapping, is_writable));
    return error;
}

static gpupool_error *seal(gpupool_lease *lease, const char *name, struct sealing *sealing,
                           const gpupool_seal_options *settings)
{
    PbDuration linger = pb_duration(from_milliseconds(settings->linger_ms));
    PbSealNameRequest request = pb_seal_name_request();
    request.lease_id = lease->id;
    request.name = (char *)name;
    request.allocation_ids = sealing->ids;
    request.n_allocation_ids = sealing->count;
    request.metadata =
        (ProtobufCBinaryData){settings->metadata_size, (uint8_t *)settings->metadata};
    if (settings->linger_ms)
        request.linger = &linger;
    request.keep = settings->keep != 0;
    request.evictable = settings->evictable != 0;

    /* Readers may come as soon as the server has it, so this process's work must be done. */
    gpupool_error *error = protect_all(sealing, false);
    if (!error)
        error = explain_lost_lease(lease->server, &lease->id, 1,
                                   CALL(lease->server, seal_name, &request, NULL));
    if (!error)
        forget_draft(lease, name);
    /* Without an answer it may be sealed. */
    if (error && !error_is_transport(error)) {
        error_free(protect_all(sealing, true));
        return error;
    }
    client_lock(lease->server->client);
    for (size_t i = 0; i < sealing->count; i++)
        sealing->blocks[i]->is_sealed = true;
    client_unlock(lease->server->client);
    return error;
}

gpupool_error *gpupool_name_seal(gpupool_lease *lease, const char *name, void *const *pointers,
                                 size_t count, const gpupool_seal_options *options)
{
    gpupool_seal_options settings;
    TRY(read_options(options, &settings, sizeof settings));
    ENTER(lease,
          name && (pointers || count == 0) && (settings.metadata || settings.metadata_size == 0));
    TRY(lease_check(lease));
    if (count > MAX_BATCH_ITEMS || settings.metadata_size > MAX_METADATA_BYTES)
        return error_new(
            STATUS_INVALID_ARGUMENT,
            "a name has at most %d allocations and 2MiB of metadata, not %zu and %zu bytes",
            MAX_BATCH_ITEMS, count, settings.metadata_size);
    gpupool_client *client = lease->server->client;
    struct sealing *sealing = calloc(1, sizeof *sealing);
    if (!sealing)
        return error_no_memory();

    gpupool_error *error = NULL;
    client_lock(client);
    for (size_t i = 0; i < count && !error; i++)
        error = add_to_sealing(lease, pointers[i], sealing);
    client_unlock(client);
    if (!error)
        error = seal(lease, name, sealing, &settings);
    for (size_t i = 0; i < sealing->count; i++)
        error_free(decrement_block(client, block_pointer(sealing->blocks[i]), AT_START_OF_BLOCK));
    free(sealing);
    return error;
}

gpupool_error *gpupool_name_abandon(gpupool_lease *lease, const char *name)
{
    ENTER(lease, name);
    struct server *server = lease->server;
    struct targets targets = {EFFECT_ABANDON, {&lease->id, 1}, .name = name};
    struct change *change = NULL;
    client_lock(server->client);
    gpupool_error *error = change_begin(server, &targets, &change);
    if (!error)
        drafts_remove(lease, name);
    client_unlock(server->client);
    if (error)
        return error;
    return server_give_up(server, change);
}

static gpupool_error *delete_name(gpupool_client *client, size_t device, const char *name,
                                  const char *tenant, bool only_if_unused)
{
    struct device_name where;
    TRY(device_resolve(client, device, &where));
    PbDeleteNameRequest request = pb_delete_name_request();
    request.device = where.text;
    request.name = (char *)name;
    request.tenant = (char *)tenant;
    request.only_if_unused = only_if_unused;
    return CALL(where.server, delete_name, &request, NULL);
}

gpupool_error *gpupool_name_delete(gpupool_client *client, size_t device, const char *name,
                                   const char *tenant)
{
    ENTER(client, name);
    return delete_name(client, device, name, tenant, false);
}

gpupool_error *gpupool_name_delete_unused(gpupool_client *client, size_t device, const char *name,
                                          const char *tenant)
{
    ENTER(client, name);
    return delete_name(client, device, name, tenant, true);
}
