/* Opening, sealing and deleting names. */
#include <stdlib.h>

#include "client/src/decode.h"
#include "client/src/mapping.h"

static gpupool_error *make_contents(struct attempt *attempt, const PbOpenNameResponse *reply,
                                    bool is_mapped, gpupool_contents **out)
{
    size_t count = reply->n_allocations;
    gpupool_contents *contents =
        malloc(sizeof *contents + count * (sizeof(void *) + sizeof(size_t)) + reply->metadata.len);
    if (!contents)
        return error_no_memory();
    void **pointers = (void *)(contents + 1);
    size_t *sizes = (void *)(pointers + count);
    *contents = (gpupool_contents){sizeof *contents, reply->writer != 0, pointers, sizes, count,
                                   sizes + count,    reply->metadata.len};
    for (size_t i = 0; i < count; i++)
        sizes[i] = reply->allocations[i]->size_bytes;
    if (reply->metadata.len)
        memcpy(sizes + count, reply->metadata.data, reply->metadata.len);

    gpupool_error *error =
        blocks_adopt(attempt->lease, reply->allocations, count, is_mapped, attempt, pointers);
    if (error)
        free(contents);
    else
        *out = contents;
    return error;
}

/* A long wait is many short ones, so that a server that hangs is noticed within the timeout. */
static gpupool_error *await_name(gpupool_lease *lease, PbOpenNameRequest request, uint64_t wait,
                                 PbOpenNameResponse **out)
{
    struct server *server = lease->server;
    uint64_t timeout = server->client->timeout, deadline = add_ceiling(monotonic_ns(), wait);
    PbDuration max_wait;
    request.max_wait = &max_wait;
    for (;;) {
        uint64_t turn = min_u64(max_u64(subtract_floor(deadline, monotonic_ns()), 1), timeout);
        max_wait = pb_duration(turn);
        bool waits = request.mode > OPEN_MODE(FAIL);
        gpupool_error *error =
            server_call(server, &UNARY(open_name, &request, timeout + (waits ? turn : 0)), out);
        if (!waits || !error_is(error, STATUS_NOT_FOUND))
            return keeper_explain(server, &lease->id, 1, error);
        if (monotonic_ns() >= deadline)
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
    TRY(gpupool_lease_check(lease));
    if (settings.mapped)
        TRY(map_socket_require_local(lease->server));

    PbOpenNameRequest request = pb_open_name_request();
    request.lease_id = lease->id;
    request.name = (char *)name;
    request.mode = (Gpupool__V1__OpenMode)min_u64(settings.mode, INT32_MAX);
    uint64_t wait =
        settings.wait_ms ? from_milliseconds(settings.wait_ms) : lease->server->client->timeout;

    struct attempt attempt = {.lease = lease};
    gpupool_error *error;
    do {
        PbOpenNameResponse *reply = NULL;
        attempt_begin(&attempt);
        error = await_name(lease, request, wait, &reply);
        if (!error)
            error = make_contents(&attempt, reply, settings.mapped, out);
        wire_free(reply);
    } while (attempt_end(&attempt, error));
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
    request.linger = settings->linger_ms ? &linger : NULL;
    request.keep = settings->keep != 0;

    /* Readers may come as soon as the server has it, so this process's work must be done. */
    gpupool_error *error = protect_all(sealing, false);
    if (!error)
        error = keeper_explain(lease->server, &lease->id, 1,
                               CALL(lease->server, seal_name, &request, NULL));
    /* Without an answer it may be sealed. */
    if (error && !error_is_transport(error))
        error_free(protect_all(sealing, true));
    client_lock(lease->server->client);
    for (size_t i = 0; i < sealing->count && (!error || error_is_transport(error)); i++)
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
    TRY(gpupool_lease_check(lease));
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
        error_free(gpupool_decrement(client, block_pointer(sealing->blocks[i])));
    free(sealing);
    return error;
}

gpupool_error *gpupool_name_abandon(gpupool_lease *lease, const char *name)
{
    ENTER(lease, name);
    PbDeleteNameRequest request = pb_delete_name_request();
    request.name = (char *)name;
    request.writer_lease_id = lease->id;
    return CALL(lease->server, delete_name, &request, NULL);
}

gpupool_error *gpupool_name_delete(gpupool_client *client, size_t device, const char *name,
                                   const char *tenant)
{
    ENTER(client, name);
    struct device_name place;
    TRY(device_resolve(client, device, &place));
    PbDeleteNameRequest request = pb_delete_name_request();
    request.device = place.text;
    request.name = (char *)name;
    request.tenant = (char *)tenant;
    return CALL(place.server, delete_name, &request, NULL);
}
