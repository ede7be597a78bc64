/* Asking many servers at once, so that hung ones cost one timeout in all. */
#pragma once

#include "client/src/client.h"

/* Whom to ask. Zeroed, it is every server, with the dns: names looked up afresh. */
struct audience {
    bool (*includes)(const struct server *server, const void *context); /* Called under the lock. */
    const void *context;
    bool skips_names;
};

enum { MOST_SURVEY_CALLS = 2 };

struct answer {
    struct server *server; /* NULL for a name that could not be looked up. */
    const char *address;
    size_t entry;
    gpupool_error *error; /* The first call's that failed. */
    struct rpc_stream *calls[MOST_SURVEY_CALLS];
    union {
        void *replies[MOST_SURVEY_CALLS];
        PbListDevicesResponse *reply;
    };
    size_t *ordinals; /* Of the reply's devices. */
};

/* In the order of the client's list, and within a name by address. */
struct survey {
    gpupool_client *client;
    struct answer *answers;
    size_t count;
};

/* Makes the same calls on each server. Destroy the survey whatever the result. */
gpupool_error *survey_ask(gpupool_client *client, struct audience audience,
                          const struct rpc_unary *calls, size_t call_count, struct survey *out);
void survey_destroy(struct survey *survey);

/* With the lock held. The later answers move up. */
void survey_drop(struct survey *survey, size_t position);

/* ---- devices.c ---- */

/* A survey of the servers' devices, which numbers those that are new. */
gpupool_error *survey_devices(gpupool_client *client, struct audience audience,
                              uint32_t holder_count, struct survey *out);

/* Freed with free(). Its text stays in the answer. */
gpupool_error *view_server(const struct answer *answer, gpupool_server_info **out);
