/* grpc.health.v1. The service "" is readiness; "liveness" fails only when a restart is the cure. */
#include <stdlib.h>

#include "common/text.h"
#include "server/service/watch.h"

typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus health_status;

struct health_watcher {
    struct watcher watcher;
    char name[64]; /* Longer than any that is known. */
    health_status last_sent;
};

struct health service_health(struct service *service)
{
    struct health health = {.is_live = true};
    for (size_t i = 0; i < service->device_count; i++) {
        struct device *device = service->devices[i];
        health.is_ready |= device_lock(device)->failure[0] == '\0';
        health.is_live &= !device->has_failed_in_service;
        device_unlock(device);
    }
    health.is_stopping = service->is_stopping;
    health.is_ready &= !service->is_draining;
    return health;
}

static health_status status_of(struct health health, const char *name)
{
    static const char *const ready_names[] = {
        "", "gpupool.v1.DeviceService", "gpupool.v1.LeaseService", "gpupool.v1.MemoryService"};
    if (strcmp(name, LIVENESS_SERVICE) == 0)
        return health.is_live ? HEALTH_STATUS(SERVING) : HEALTH_STATUS(NOT_SERVING);
    for (size_t i = 0; i < COUNT_OF(ready_names); i++)
        if (strcmp(name, ready_names[i]) == 0)
            return health.is_ready ? HEALTH_STATUS(SERVING) : HEALTH_STATUS(NOT_SERVING);
    return HEALTH_STATUS(SERVICE_UNKNOWN);
}

void handle_health_check(struct rpc_call *call, const void *message)
{
    const PbHealthRequest *request = message;
    PbHealthResponse reply = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    gpupool_error *error = NULL;
    reply.status = status_of(service_health(rpc_call_context(call)), request->service);
    if (reply.status == HEALTH_STATUS(SERVICE_UNKNOWN))
        error = error_new(STATUS_NOT_FOUND, "no such service; ask for \"\" or \"liveness\"");
    rpc_call_reply(call, error, &reply);
}

static struct rpc_buffer next_health(struct watcher *watcher, struct outlook *outlook)
{
    struct health_watcher *own = CONTAINER_OF(watcher, struct health_watcher, watcher);
    PbHealthResponse message = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    message.status = status_of(outlook->health, own->name);
    if (message.status == own->last_sent)
        return (struct rpc_buffer){0};
    own->last_sent = message.status;
    return rpc_buffer_pack(&message);
}

void handle_health_watch(struct rpc_call *call, const void *message)
{
    const PbHealthRequest *request = message;
    struct health_watcher *own = calloc(1, sizeof *own);
    if (own)
        text_copy(own->name, sizeof own->name, request->service);
    watcher_start(call, own ? &own->watcher : NULL, next_health);
}
