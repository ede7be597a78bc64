/* Servers' health. */
#include "client/src/api/enter.h"
#include "client/src/fleet/fanout.h"

enum { READINESS, LIVENESS, CHECK_COUNT };

static bool is_serving(const struct answer *answer, size_t check)
{
    const PbHealthResponse *reply = answer->replies[check];
    return !answer->error && reply->status == HEALTH_STATUS(SERVING);
}

gpupool_error *gpupool_list_health(gpupool_client *client,
                                   int (*visit)(const gpupool_health_info *, void *), void *context)
{
    ENTER(client, visit);
    PbHealthRequest requests[CHECK_COUNT];
    struct rpc_unary calls[CHECK_COUNT];
    for (size_t check = 0; check < CHECK_COUNT; check++) {
        grpc__health__v1__health_check_request__init(&requests[check]);
        requests[check].service = check == LIVENESS ? LIVENESS_SERVICE : "";
        calls[check] = (struct rpc_unary){HEALTH_CHECK_PATH, &requests[check],
                                          &grpc__health__v1__health_check_response__descriptor,
                                          client->timeout};
    }
    struct fanout fanout;
    gpupool_error *error =
        fanout_ask(client, (struct fanout_filter){.skips_gaps = true}, calls, CHECK_COUNT, &fanout);
    for (size_t i = 0; !error && i < fanout.count; i++) {
        const struct answer *answer = &fanout.answers[i];
        gpupool_health_info info = {sizeof info, answer->address, answer->error,
                                    is_serving(answer, READINESS), is_serving(answer, LIVENESS)};
        if (visit(&info, context))
            break;
    }
    fanout_destroy(&fanout);
    return error;
}
