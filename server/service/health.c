/* grpc.health.v1. The service "" is readiness; "liveness" fails only when a restart is the cure. */
#include <stdlib.h>

#include "server/service/service.h"

typedef Grpc__Health__V1__HealthCheckResponse__ServingStatus health_status;

struct health_watcher {
    struct rpc_call *call;
    const char *name;
    health_status last_sent;
    bool is_sending, has_gone;
    LIST_ENTRY(health_watcher) in_service;
};

struct health {
    bool is_ready, is_live;
};

static struct health read_health(struct service *service)
{
    struct health health = {.is_live = true};
    for (size_t i = 0; i < service->device_count; i++) {
        struct device *device = service->devices[i];
        health.is_ready |= device_lock(device)->failure[0] == '\0';
        health.is_live &= !device->has_failed_in_service;
        device_unlock(device);
    }
    health.is_ready &= !service->is_stopping;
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
    reply.status = status_of(read_health(rpc_call_context(call)), request->service);
    if (reply.status == HEALTH_STATUS(SERVICE_UNKNOWN))
        error = error_new(STATUS_NOT_FOUND, "no such service; ask for \"\" or \"liveness\"");
    rpc_call_reply(call, error, &reply);
}

static void on_sent(void *state, bool is_sent);

/* With the health lock held. */
static void advance(struct service *service, struct health_watcher *watcher, struct health health)
{
    if (watcher->is_sending)
        return;
    bool has_gone = watcher->has_gone || rpc_call_is_cancelled(watcher->call);
    PbHealthResponse message = GRPC__HEALTH__V1__HEALTH_CHECK_RESPONSE__INIT;
    message.status = status_of(health, watcher->name);
    if (!has_gone && message.status != watcher->last_sent) {
        watcher->last_sent = message.status;
        watcher->is_sending = true;
        rpc_call_send(watcher->call, rpc_buffer_pack(&message), on_sent, watcher);
    } else if (has_gone || service->is_stopping) {
        LIST_REMOVE(watcher, in_service);
        rpc_call_reply(watcher->call, service_require_running(service), NULL);
        free(watcher);
    }
}

static void on_sent(void *state, bool is_sent)
{
    struct health_watcher *watcher = state;
    struct service *service = rpc_call_context(watcher->call);
    uv_mutex_lock(&service->health_lock);
    watcher->is_sending = false;
    watcher->has_gone = !is_sent;
    advance(service, watcher, read_health(service));
    uv_mutex_unlock(&service->health_lock);
}

void handle_health_watch(struct rpc_call *call, const void *message)
{
    const PbHealthRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct health_watcher *watcher = malloc(sizeof *watcher);
    if (!watcher) {
        rpc_call_reply(call, error_no_memory(), NULL);
        return;
    }
    *watcher = (struct health_watcher){.call = call, .name = request->service};
    uv_mutex_lock(&service->health_lock);
    LIST_INSERT_HEAD(&service->health_watchers, watcher, in_service);
    advance(service, watcher, read_health(service));
    uv_mutex_unlock(&service->health_lock);
}

void health_update(struct service *service)
{
    uv_mutex_lock(&service->health_lock);
    struct health health = read_health(service);
    for (struct health_watcher *watcher = LIST_FIRST(&service->health_watchers), *next; watcher;
         watcher = next) {
        next = LIST_NEXT(watcher, in_service);
        advance(service, watcher, health);
    }
    uv_mutex_unlock(&service->health_lock);
}
