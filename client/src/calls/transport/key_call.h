/* What one call of the cache asks and learns, by either transport. */
#pragma once

#include <sys/uio.h>

#include "client/src/base/state.h"
#include "common/messages.h"
#include "common/rpc/wire.h"

/* It keeps within the limits of a request. Its items start as misses. */
struct key_call {
    struct server *server;
    gpupool_cache_verb verb;
    const char *name_space;
    size_t count;
    gpupool_cache_item **items;
    ProtobufCBinaryData *keys;
    uint64_t *sizes;                  /* Of each item's pieces, for a put or a get_into. */
    const _Atomic bool *is_cancelled; /* Or NULL. */
};

/* CANCELLED if the flag, which may be NULL, is set. */
gpupool_error *check_batch_cancelled(const _Atomic bool *is_cancelled);

/* Makes a miss of it, and frees any value. */
void item_forget(gpupool_cache_item *item);

PbPutValuesRequest key_call_put_request(const struct key_call *call);
PbGetValuesRequest key_call_get_request(const struct key_call *call);

/* ---- Replies ---- */

gpupool_error *key_call_take_flags(const struct key_call *call, const protobuf_c_boolean *flags,
                                   size_t count);
/* The start of a get's reply. It makes room for the values, if the caller has not. */
gpupool_error *key_call_take_sizes(const struct key_call *call, const uint32_t *sizes,
                                   size_t count);
/* Its end, once all the values have come. */
gpupool_error *key_call_take_broken(const struct key_call *call, const PbGetValuesResponse *reply);

/* ---- The values, end to end ---- */

struct value_cursor {
    const struct key_call *call;
    size_t item, piece, offset;
    uint64_t left_bytes;
};

/* Over all values of a put, or those that a get has found. */
struct value_cursor value_cursor_start(const struct key_call *call);
/* The next bytes that are adjacent, `size` at most. Some must be left. */
struct iovec value_cursor_take(struct value_cursor *cursor, size_t size);
