#include "client/src/calls/transport/key_call.h"

#include <stdlib.h>

gpupool_error *check_batch_cancelled(const _Atomic bool *is_cancelled)
{
    if (is_cancelled && *is_cancelled)
        return error_new(STATUS_CANCELLED, "the batch was cancelled");
    return NULL;
}

void item_forget(gpupool_cache_item *item)
{
    void *value = item->value;
    item->ok = false;
    item->value = NULL;
    item->value_size = 0;
    free(value);
}

PbPutValuesRequest key_call_put_request(const struct key_call *call)
{
    PbPutValuesRequest request = pb_put_values_request();
    request.name_space = (char *)call->name_space;
    request.keys = call->keys;
    request.sizes = call->sizes;
    request.n_keys = request.n_sizes = call->count;
    return request;
}

PbGetValuesRequest key_call_get_request(const struct key_call *call)
{
    PbGetValuesRequest request = pb_get_values_request();
    request.name_space = (char *)call->name_space;
    request.keys = call->keys;
    request.n_keys = call->count;
    if (call->verb == GPUPOOL_CACHE_GET_INTO) {
        request.sizes = call->sizes;
        request.n_sizes = call->count;
    }
    return request;
}

/* ---- Replies ---- */

static gpupool_error *check_count(const struct key_call *call, size_t count)
{
    return count == call->count ? NULL : bad_reply(call->server, "is for another number of keys");
}

gpupool_error *key_call_take_flags(const struct key_call *call, const protobuf_c_boolean *flags,
                                   size_t count)
{
    TRY(check_count(call, count));
    for (size_t i = 0; i < count; i++)
        call->items[i]->ok = flags[i] != 0;
    return NULL;
}

gpupool_error *key_call_take_sizes(const struct key_call *call, const uint32_t *sizes, size_t count)
{
    TRY(check_count(call, count));
    bool has_room = call->verb == GPUPOOL_CACHE_GET_INTO;
    for (size_t i = 0; i < count; i++) {
        gpupool_cache_item *item = call->items[i];
        if (sizes[i] == 0)
            continue;
        if (has_room ? sizes[i] != call->sizes[i] : sizes[i] > MAX_VALUE_BYTES)
            return bad_reply(call->server, "has a value of the wrong size");
        item->value = has_room ? NULL : malloc(sizes[i]);
        if (!has_room && !item->value)
            return error_no_memory();
        item->value_size = sizes[i];
        item->ok = true;
    }
    return NULL;
}

gpupool_error *key_call_take_broken(const struct key_call *call, const PbGetValuesResponse *reply)
{
    for (size_t i = 0; i < reply->n_broken; i++) {
        if (reply->broken[i] >= call->count)
            return bad_reply(call->server, "names a key that was not asked for");
        item_forget(call->items[reply->broken[i]]);
    }
    return NULL;
}

/* ---- The values, end to end ---- */

static uint64_t moved_bytes(const struct key_call *call, size_t index)
{
    return call->verb == GPUPOOL_CACHE_PUT ? call->sizes[index] : call->items[index]->value_size;
}

struct value_cursor value_cursor_start(const struct key_call *call)
{
    struct value_cursor cursor = {.call = call};
    for (size_t i = 0; i < call->count; i++)
        cursor.left_bytes += moved_bytes(call, i);
    return cursor;
}

/* False once the cursor is past its item's last piece. */
static bool find_piece(const struct value_cursor *cursor, gpupool_cache_piece *out)
{
    const gpupool_cache_item *item = cursor->call->items[cursor->item];
    if (cursor->call->verb == GPUPOOL_CACHE_GET) {
        *out = (gpupool_cache_piece){item->value, item->value_size};
        return cursor->piece == 0;
    }
    if (moved_bytes(cursor->call, cursor->item) == 0 || cursor->piece == item->piece_count)
        return false;
    *out = item->pieces[cursor->piece];
    return true;
}

struct iovec value_cursor_take(struct value_cursor *cursor, size_t size)
{
    INVARIANT(cursor->left_bytes > 0 && size > 0);
    gpupool_cache_piece piece;
    for (;; cursor->offset = 0) {
        if (!find_piece(cursor, &piece)) {
            cursor->item++;
            cursor->piece = 0;
        } else if (cursor->offset == piece.size) {
            cursor->piece++;
        } else {
            break;
        }
    }
    struct iovec next = {(char *)piece.data + cursor->offset,
                         min_u64(size, piece.size - cursor->offset)};
    cursor->offset += next.iov_len;
    SUBTRACT(cursor->left_bytes, next.iov_len);
    return next;
}
