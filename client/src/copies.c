/* Writes, reads, fills and copies. */
#include <stdlib.h>

#include "client/src/scatter.h"

/* A fill or a copy within a server is cut into calls, so that the deadline measures progress. */
#define CALL_BYTES (64 * MIB)
/* What a copy between servers holds in this process at a time. */
#define RELAY_BYTES (16 * MIB)

static gpupool_error *locate(gpupool_client *client, const void *pointer, size_t size,
                             const void *host, struct place *out)
{
    client_lock(client);
    gpupool_error *error = place_find(client, pointer, size, host, out);
    client_unlock(client);
    return error;
}

gpupool_error *gpupool_write(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, source || size == 0);
    struct place place;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, source, &place));
    return scatter(TO_DEVICE, &place, 1, NULL);
}

gpupool_error *gpupool_read(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, target || size == 0);
    struct place place;
    if (size == 0)
        return NULL;
    TRY(locate(client, source, size, target, &place));
    return scatter(TO_HOST, &place, 1, NULL);
}

static PbRange range_from(struct place whole, uint64_t offset)
{
    struct place part = place_part(whole, offset, CALL_BYTES);
    return place_range(&part);
}

gpupool_error *gpupool_fill(gpupool_client *client, void *target, uint8_t value, size_t size)
{
    ENTER(client, true);
    struct place whole;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, NULL, &whole));
    for (uint64_t done = 0; done < size; done += CALL_BYTES) {
        PbRange range = range_from(whole, done);
        PbFillRequest request = pb_fill_request();
        request.range = &range;
        request.value = value;
        TRY(keeper_explain(whole.server, &whole.lease_id, 1,
                           CALL(whole.server, fill, &request, NULL)));
    }
    return NULL;
}

static gpupool_error *copy_within_server(struct place target, struct place source)
{
    uint64_t lease_ids[] = {target.lease_id, source.lease_id};
    for (uint64_t done = 0; done < target.size_bytes; done += CALL_BYTES) {
        PbRange to = range_from(target, done), from = range_from(source, done);
        PbCopyRequest request = pb_copy_request();
        request.target = &to;
        request.source = &from;
        TRY(keeper_explain(target.server, lease_ids, 2, CALL(target.server, copy, &request, NULL)));
    }
    return NULL;
}

static gpupool_error *copy_between_servers(struct place target, struct place source)
{
    char *relay = malloc(min_u64(target.size_bytes, RELAY_BYTES));
    gpupool_error *error = relay ? NULL : error_no_memory();
    for (uint64_t done = 0; done < target.size_bytes && !error; done += RELAY_BYTES) {
        struct place to = place_part(target, done, RELAY_BYTES),
                     from = place_part(source, done, RELAY_BYTES);
        to.host = from.host = relay;
        if (!(error = scatter(TO_HOST, &from, 1, NULL)))
            error = scatter(TO_DEVICE, &to, 1, NULL);
    }
    free(relay);
    return error;
}

gpupool_error *gpupool_copy(gpupool_client *client, void *target, const void *source, size_t size)
{
    ENTER(client, true);
    struct place to, from;
    if (size == 0)
        return NULL;
    TRY(locate(client, target, size, NULL, &to));
    TRY(locate(client, source, size, NULL, &from));
    /* The server sees only parts, which need not overlap where the whole does. Two leases have
     * pointers of their own to one allocation. */
    if (to.server == from.server && to.allocation_id == from.allocation_id &&
        to.offset < from.offset + size && from.offset < to.offset + size)
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");
    return to.server == from.server ? copy_within_server(to, from) : copy_between_servers(to, from);
}
