/* The functions of server.h that only read or set a call's fields. */
#include "common/rpc/listener/tls.h"
#include "common/rpc/server/call.h"
#include "common/text.h"

void *rpc_call_context(const struct rpc_call *call)
{
    return call->set->config->context;
}

const struct rpc_method *rpc_call_method(const struct rpc_call *call)
{
    return call->method;
}

struct rpc_pass rpc_call_pass(const struct rpc_call *call)
{
    return call->pass;
}

bool rpc_call_is_cancelled(const struct rpc_call *call)
{
    return call->is_cancelled;
}

struct rpc_text rpc_call_header(const struct rpc_call *call, const char *key)
{
    for (size_t i = 0; i < call->metadata.count; i++) {
        const grpc_metadata *header = &call->metadata.metadata[i];
        if (grpc_slice_str_cmp(header->key, key) == 0)
            return (struct rpc_text){(const char *)GRPC_SLICE_START_PTR(header->value),
                                     GRPC_SLICE_LENGTH(header->value)};
    }
    return (struct rpc_text){0};
}

void rpc_call_peer(const struct rpc_call *call, char out[ADDRESS_BYTES])
{
    text_copy(out, ADDRESS_BYTES, call->http2->connection->peer);
}

enum rpc_security rpc_call_security(const struct rpc_call *call,
                                    void (*visit)(void *state, struct rpc_text name), void *state)
{
    return tls_describe(call->http2->connection, visit, state);
}

void rpc_call_drop_request(struct rpc_call *call)
{
    wire_free(call->request);
    call->request = NULL;
}

uint64_t rpc_call_count_request(struct rpc_call *call, _Atomic uint64_t *total)
{
    INVARIANT(call->request && !call->counted_in);
    call->counted_in = total;
    call->counted_bytes = wire_footprint(call->request);
    return atomic_fetch_add(total, call->counted_bytes) + call->counted_bytes;
}

void rpc_call_on_finish(struct rpc_call *call,
                        void (*on_finish)(void *state, const gpupool_error *error,
                                          struct rpc_buffer reply),
                        void *state)
{
    INVARIANT(!call->is_finished && !call->on_finish);
    call->on_finish = on_finish;
    call->finish_state = state;
}
