/* The handlers of grpc.health.v1. The service "" stands for readiness. */
#include "server/grpc/standard_services.h"
#include "server/node/watchers.h"

static enum probe probe_named(const char *name)
{
    static const char *const ready_names[] = {
        "", "gpupool.v1.DeviceService", "gpupool.v1.LeaseService", "gpupool.v1.MemoryService"};
    if (strcmp(name, LIVENESS_SERVICE) == 0)
        return PROBE_LIVENESS;
    for (size_t i = 0; i < COUNT_OF(ready_names); i++)
        if (strcmp(name, ready_names[i]) == 0)
            return PROBE_READINESS;
    return PROBE_UNKNOWN;
}

static PbHealthResponse encode_result(enum probe_result result)
{
    static const Grpc__Health__V1__HealthCheckResponse__ServingStatus on_wire[] = {
        [PROBE_NOT_SERVING] = HEALTH_STATUS(NOT_SERVING),
        [PROBE_SERVING] = HEALTH_STATUS(SERVING),
        [PROBE_NOT_KNOWN] = HEALTH_STATUS(SERVICE_UNKNOWN),
    };
    PbHealthResponse response = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    response.status = on_wire[result];
    return response;
}

void handle_check_health(struct rpc_call *call, const void *message)
{
    const PbHealthRequest *request = message;
    struct caller caller = caller_of(call, request);
    enum probe_result result =
        health_probe(node_health(caller.node), probe_named(request->service));
    gpupool_error *error = NULL;
    if (result == PROBE_NOT_KNOWN)
        error = error_new(STATUS_NOT_FOUND, "no such service; ask for \"\" or \"liveness\"");
    PbHealthResponse response = encode_result(result);
    rpc_call_reply(call, error, &response);
}

static void send_result(void *call, enum probe_result result, sent_callback *on_sent, void *state)
{
    PbHealthResponse response = encode_result(result);
    rpc_call_send(call, rpc_buffer_pack(&response), on_sent, state);
}

void handle_watch_health(struct rpc_call *call, const void *message)
{
    const PbHealthRequest *request = message;
    struct caller caller = caller_of(call, request);
    node_watch_health(&caller, probe_named(request->service), send_result);
}
