#include "server/node/cache_keys.h"

#include <stdlib.h>

#include "common/rendezvous.h"
#include "common/units.h"
#include "server/base/field_checks.h"

gpupool_error *cache_check_namespace(const char *name_space)
{
    if (!*name_space)
        return error_new(STATUS_INVALID_ARGUMENT, "the namespace is empty");
    return check_text("the namespace", name_space, MAX_NAMESPACE_BYTES);
}

static gpupool_error *check_key(const struct keys_request *request, enum cache_verb verb,
                                size_t index)
{
    size_t key_bytes = request->read_key(request->keys, index).iov_len;
    uint64_t size_bytes = request->size_count ? request->sizes[index] : 0;
    if (key_bytes == 0 || key_bytes > MAX_CACHE_KEY_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "key %zu has %zu bytes, and must have from 1 to %d", index, key_bytes,
                         MAX_CACHE_KEY_BYTES);
    if (size_bytes > MAX_VALUE_BYTES || (size_bytes == 0 && verb == CACHE_PUT))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "value %zu has %" PRIu64 " bytes, and must have from 1 to %s", index,
                         size_bytes, format_size(MAX_VALUE_BYTES).text);
    return NULL;
}

static gpupool_error *check_request(const struct keys_request *request, enum cache_verb verb)
{
    TRY(cache_check_namespace(request->name_space));
    TRY(check_count("keys", request->key_count, MAX_CACHE_KEYS));
    if (request->size_count != request->key_count && (request->size_count || verb == CACHE_PUT))
        return error_new(STATUS_INVALID_ARGUMENT, "the request has %zu keys, but %zu sizes",
                         request->key_count, request->size_count);
    size_t total_bytes = 0;
    for (size_t i = 0; i < request->key_count; i++) {
        TRY(check_key(request, verb, i));
        total_bytes += request->read_key(request->keys, i).iov_len;
    }
    return check_count("bytes of keys", total_bytes, MAX_CACHE_REQUEST_BYTES);
}

static size_t list_candidates(const struct node *node, struct candidate out[MAX_DEVICES])
{
    size_t count = 0;
    for (size_t i = 0; i < node->device_count; i++) {
        uint64_t weight = node->devices[i]->cache_weight;
        if (weight)
            out[count++] = candidate_of(node->devices[i]->backend->properties.uuid, weight, i);
    }
    rendezvous_sort(out, count);
    return count;
}

gpupool_error *cache_keys_open(struct cache_batch *batch, const struct caller *caller,
                               enum cache_verb verb, const struct keys_request *request)
{
    TRY(check_request(request, verb));
    struct batch_key *keys = reallocarray(NULL, request->key_count + 1, sizeof *keys);
    if (!keys)
        return error_no_memory();
    struct candidate candidates[MAX_DEVICES];
    size_t candidate_count = list_candidates(caller->node, candidates);
    uint64_t seed = cache_namespace_seed(request->name_space);
    for (size_t i = 0; i < request->key_count; i++) {
        struct iovec key = request->read_key(request->keys, i);
        uint64_t hash = cache_key_hash(seed, key.iov_base, key.iov_len);
        keys[i] =
            (struct batch_key){.key = {key.iov_base, key.iov_len, hash},
                               .size_bytes = request->size_count ? (uint32_t)request->sizes[i] : 0};
        if (candidate_count)
            keys[i].device =
                caller->node->devices[rendezvous_choose(candidates, candidate_count, hash)];
    }
    *batch = (struct cache_batch){.verb = verb,
                                  .tenant = caller->tenant,
                                  .name_space = request->name_space,
                                  .keys = keys,
                                  .count = request->key_count,
                                  .takes_no_entries = node_is_draining(caller->node)};
    cache_batch_begin(batch);
    return NULL;
}

void cache_keys_close(struct cache_batch *batch)
{
    cache_batch_end(batch);
    free(batch->keys);
}

void cache_keys_tell(const struct cache_batch *batch, flags_visitor *add_flags, struct reply *reply)
{
    for (size_t first = 0; first < batch->count; first += FLAGS_AT_ONCE) {
        bool flags[FLAGS_AT_ONCE];
        size_t count = min_u64(batch->count - first, FLAGS_AT_ONCE);
        for (size_t i = 0; i < count; i++)
            flags[i] = batch->keys[first + i].is_ok;
        add_flags(reply, flags, count);
    }
}
