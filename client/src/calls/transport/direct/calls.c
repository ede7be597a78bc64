#include "client/src/calls/transport/direct/calls.h"

#include "client/src/calls/transport/direct/exchange.h"
#include "common/rpc/direct/flat_stats.h"

/* False if the protocol has no such call. */
static bool find_call(const ProtobufCMessage *request, enum direct_call *out)
{
#define MATCH(number, rpc) \
    if (request->descriptor == PB_TYPE(rpc##_request)) \
        *out = DIRECT_##rpc;
    *out = DIRECT_CALL_COUNT;
    DIRECT_RPCS(MATCH)
    if (*out == DIRECT_get_memory_stats && ((const PbGetMemoryStatsRequest *)request)->brief)
        *out = DIRECT_flat_stats;
    return *out != DIRECT_CALL_COUNT;
}

static gpupool_error *decode_flat_stats(const void *bytes, size_t size,
                                        const ProtobufCMessageDescriptor *type, void *out)
{
    INVARIANT(type == PB_TYPE(get_memory_stats_response));
    return flat_stats_unpack(bytes, size, out);
}

static gpupool_error *run(struct exchange *exchange, struct frame frame,
                          const struct rpc_unary *call, void *out)
{
    TRY(exchange_send_request(exchange, frame, call->request, true));
    if (!direct_flush(exchange->connection) || !exchange_receive_frame(exchange))
        return exchange_fail(exchange);
    return exchange_finish(exchange,
                           frame.code == DIRECT_flat_stats ? decode_flat_stats : wire_unpack_flat,
                           call->reply_type, out);
}

bool direct_call_once(struct direct_pool *pool, const struct rpc_unary *call, uint64_t deadline,
                      struct rpc_attempt *attempt, void *out, gpupool_error **out_error)
{
    enum direct_call code;
    if (!pool->is_on || !find_call(call->request, &code))
        return false;
    size_t size = protobuf_c_message_get_packed_size(call->request);
    struct exchange exchange;
    if (size > direct_request_limit(code) ||
        !exchange_begin(&exchange, pool, code, call->timeout, deadline, attempt))
        return false;
    *out_error =
        run(&exchange, (struct frame){.code = (uint8_t)code, .size = (uint32_t)size}, call, out);
    return true;
}
