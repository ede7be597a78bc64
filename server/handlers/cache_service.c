/* The handlers of CacheService. */
#include "server/handlers/cache_service.h"

#include "server/handlers/decode.h"
#include "server/handlers/encode.h"
#include "server/handlers/handlers.h"
#include "server/node/cache_calls.h"

static struct iovec read_key(const void *keys, size_t index)
{
    const ProtobufCBinaryData *key = (const ProtobufCBinaryData *)keys + index;
    return (struct iovec){key->data, key->len};
}

#define DECODE_KEYS(request, ...) \
    ((struct keys_request){.name_space = (request)->name_space, \
                           .keys = (request)->keys, \
                           .key_count = (request)->n_keys, \
                           .read_key = read_key, \
                           __VA_ARGS__})

/* Defines the function that adds flags to the reply of an RPC. */
#define DEFINE_ADD_FLAGS(Rpc, rpc, field) \
    static void add_##field(struct reply *reply, const bool *flags, size_t count) \
    { \
        protobuf_c_boolean wide[FLAGS_AT_ONCE]; \
        for (size_t i = 0; i < count; i++) \
            wide[i] = flags[i]; \
        Pb##Rpc##Response message = pb_##rpc##_response(); \
        message.field = wide; \
        message.n_##field = count; \
        reply_add(reply, &message); \
    }

DEFINE_ADD_FLAGS(FindKeys, find_keys, present)
DEFINE_ADD_FLAGS(DeleteKeys, delete_keys, deleted)
DEFINE_ADD_FLAGS(PutValues, put_values, stored)

void handle_find_keys(const struct caller *caller, const void *message)
{
    const PbFindKeysRequest *request = message;
    node_act_on_keys(caller, CACHE_FIND, &DECODE_KEYS(request), add_present);
}

void handle_delete_keys(const struct caller *caller, const void *message)
{
    const PbDeleteKeysRequest *request = message;
    node_act_on_keys(caller, CACHE_DELETE, &DECODE_KEYS(request), add_deleted);
}

/* ---- PutValues and GetValues ---- */

struct keys_request decode_put(const PbPutValuesRequest *request)
{
    return DECODE_KEYS(request, .sizes = request->sizes, .size_count = request->n_sizes);
}

struct keys_request decode_get(const PbGetValuesRequest *request)
{
    return DECODE_KEYS(request, .sizes = request->sizes, .size_count = request->n_sizes);
}

static void add_broken(const struct value_stream *stream, struct reply *reply)
{
    for (size_t i = value_stream_next_broken(stream, 0); i < stream->batch.count;
         i = value_stream_next_broken(stream, i + 1)) {
        PbGetValuesResponse message = pb_get_values_response();
        message.broken = &(uint32_t){(uint32_t)i};
        message.n_broken = 1;
        reply_add(reply, &message);
    }
}

void value_stream_finish(struct value_stream *stream, gpupool_error *error)
{
    struct reply reply = {0};
    if (stream->batch.verb == CACHE_PUT)
        cache_keys_tell(&stream->batch, add_stored, &reply);
    else
        add_broken(stream, &reply);
    value_stream_close(stream);
    caller_finish(stream->caller, error, &reply);
}

/* ---- Namespaces ---- */

static void add_namespace(struct reply *reply, const struct namespace_info *name_space)
{
    PbNamespace item = pb_namespace();
    item.name = (char *)name_space->name;
    item.tenant = (char *)name_space->tenant;
    item.device = (char *)name_space->device;
    item.entry_count = name_space->entry_count;
    item.size_bytes = name_space->size_bytes;

    PbListNamespacesResponse response = pb_list_namespaces_response();
    response.n_namespaces = 1;
    response.namespaces = (PbNamespace *[]){&item};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_token, ListNamespaces, list_namespaces)

void handle_list_namespaces(const struct caller *caller, const void *message)
{
    const PbListNamespacesRequest *request = message;
    node_list_namespaces(caller, DECODE_PAGE(request, add_token), add_namespace);
}

void handle_clear_namespace(const struct caller *caller, const void *message)
{
    const PbClearNamespaceRequest *request = message;
    struct namespace_info cleared = {0};
    gpupool_error *error =
        node_clear_namespace(caller, request->name_space, request->tenant, &cleared);
    PbClearNamespaceResponse response = pb_clear_namespace_response();
    response.entry_count = cleared.entry_count;
    response.size_bytes = cleared.size_bytes;
    caller_reply(caller, error, &response);
}
