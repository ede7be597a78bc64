/* Asking many servers at once, so that hung ones cost one timeout in all. */
#pragma once

#include "client/src/client.h"

/* Whom to ask. Zeroed, it is every server. */
struct audience {
    bool (*includes)(const struct server *server, const void *context);
    const void *context;
};

struct answer {
    struct server *server;
    struct rpc_stream *call;
    gpupool_error *error;
    PbListDevicesResponse *reply;
};

struct survey {
    struct answer *answers;
    size_t count;
};

/* Asks for the servers' devices, and numbers what is new. Destroy it whatever the result. */
gpupool_error *survey_take(gpupool_client *client, struct audience audience, uint32_t holder_count,
                           struct survey *out);
void survey_destroy(struct survey *survey);

size_t survey_ordinal(const struct answer *answer, const PbDevice *device);

/* Freed with free(). Its text stays in the answer. */
gpupool_error *view_server(const struct answer *answer, gpupool_server_info **out);
