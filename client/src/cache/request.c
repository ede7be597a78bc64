#include "client/src/cache/request.h"

#include <string.h>

#include "common/text.h"

static bool has_pieces(const struct request *request)
{
    return request->verb == GPUPOOL_CACHE_PUT || request->verb == GPUPOOL_CACHE_GET_INTO;
}

uint64_t request_piece_bytes(const struct request *request, const gpupool_cache_item *item)
{
    uint64_t total = 0;
    for (size_t i = 0; has_pieces(request) && i < item->piece_count; i++)
        total = add_ceiling(total, item->pieces[i].size);
    return total;
}

static gpupool_error *check_namespace(const char *name_space)
{
    size_t size = strlen(name_space);
    if (size == 0 || size > MAX_NAMESPACE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "a namespace must have 1 to %d bytes, not %zu",
                         MAX_NAMESPACE_BYTES, size);
    if (!text_is_utf8(name_space))
        return error_new(STATUS_INVALID_ARGUMENT, "the namespace is not valid UTF-8");
    return NULL;
}

static gpupool_error *check_item(const struct request *request, const gpupool_cache_item *item)
{
    if (item->key_size == 0 || item->key_size > MAX_CACHE_KEY_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "a key must have 1 to %d bytes, not %zu",
                         MAX_CACHE_KEY_BYTES, item->key_size);
    if (!item->key)
        return error_new(STATUS_INVALID_ARGUMENT, "its key is NULL");
    for (size_t i = 0; has_pieces(request) && i < item->piece_count; i++)
        if (!item->pieces || (item->pieces[i].size > 0 && !item->pieces[i].data))
            return error_new(STATUS_INVALID_ARGUMENT, "its piece %zu is NULL", i);
    if (request->verb != GPUPOOL_CACHE_PUT)
        return NULL;
    uint64_t size = request_piece_bytes(request, item);
    if (size == 0 || size > MAX_VALUE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a value must have 1 byte to 1GiB, not %" PRIu64 " bytes", size);
    return NULL;
}

gpupool_error *request_prepare(const struct request *request)
{
    for (size_t i = 0; i < request->count; i++) {
        gpupool_cache_item *item = &request->items[i];
        item->ok = false;
        item->value = NULL;
        item->value_size = 0;
    }
    if (request->verb < GPUPOOL_CACHE_PUT || request->verb > GPUPOOL_CACHE_DELETE)
        return error_new(STATUS_INVALID_ARGUMENT, "%d is no verb of the cache", request->verb);
    TRY(check_namespace(request->name_space));
    for (size_t i = 0; i < request->count; i++) {
        gpupool_error *error = check_item(request, &request->items[i]);
        if (error)
            return error_wrap(error, "item %zu", i);
    }
    return NULL;
}
