/* From a request on the cache to a batch: its checks, and each key's device. */
#pragma once

#include "server/node/node.h"

/* What it points to must last as long as the batch. */
struct keys_request {
    const char *name_space;
    /* The keys stay in the adapter's own form, so that a call needs no second list of them. */
    const void *keys;
    size_t key_count;
    struct iovec (*read_key)(const void *keys, size_t index);
    const uint64_t *sizes;
    size_t size_count;
};

gpupool_error *cache_check_namespace(const char *name_space);

/* It begins the batch. One that was opened needs closing. */
gpupool_error *cache_keys_open(struct cache_batch *batch, const struct caller *caller,
                               enum cache_verb verb, const struct keys_request *request);
void cache_keys_close(struct cache_batch *batch);

/* Adds a flag for each key to a reply, a few hundred at a time. */
typedef void flags_visitor(struct reply *reply, const bool *flags, size_t count);
enum { FLAGS_AT_ONCE = 512 };
void cache_keys_tell(const struct cache_batch *batch, flags_visitor *add_flags,
                     struct reply *reply);
