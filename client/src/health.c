/* Servers' health. */
#include <stdlib.h>

#include "client/src/client.h"

enum { READINESS, LIVENESS, CHECK_COUNT };

struct health_answer {
    struct rpc_stream *streams[CHECK_COUNT];
    uint32_t is_serving[CHECK_COUNT];
    gpupool_error *error;
};

static void collect_health(struct health_answer *answer, const struct rpc_unary *calls)
{
    for (size_t check = 0; check < CHECK_COUNT; check++) {
        PbHealthResponse *reply = NULL;
        gpupool_error *error = rpc_call_end(answer->streams[check], &calls[check], &reply);
        answer->error = error_first(answer->error, error);
        answer->is_serving[check] = reply && reply->status == HEALTH_STATUS(SERVING);
        wire_free(reply);
    }
}

gpupool_error *gpupool_list_health(gpupool_client *client,
                                   int (*visit)(const gpupool_health_info *, void *), void *context)
{
    ENTER(client, visit);
    struct health_answer *answers = calloc(client->server_count, sizeof *answers);
    if (!answers)
        return error_no_memory();
    PbHealthRequest requests[CHECK_COUNT];
    struct rpc_unary calls[CHECK_COUNT];
    for (size_t check = 0; check < CHECK_COUNT; check++) {
        grpc__health__v1__health_check_request__init(&requests[check]);
        requests[check].service = check == LIVENESS ? LIVENESS_SERVICE : "";
        calls[check] = (struct rpc_unary){HEALTH_CHECK_PATH, &requests[check],
                                          &grpc__health__v1__health_check_response__descriptor,
                                          client->timeout, NULL};
        for (size_t i = 0; i < client->server_count; i++)
            answers[i].streams[check] = rpc_call_begin(client->servers[i].control, &calls[check]);
    }
    for (size_t i = 0; i < client->server_count; i++)
        collect_health(&answers[i], calls);

    bool stop = false;
    for (size_t i = 0; i < client->server_count; i++) {
        const struct health_answer *answer = &answers[i];
        gpupool_health_info info = {sizeof info, client->servers[i].address.text, answer->error,
                                    !answer->error && answer->is_serving[READINESS],
                                    !answer->error && answer->is_serving[LIVENESS]};
        stop = stop || visit(&info, context) != 0;
        error_free(answer->error);
    }
    free(answers);
    return NULL;
}
