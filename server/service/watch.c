#include "server/service/watch.h"

#include <stdlib.h>

static void outlook_open(struct outlook *outlook, struct service *service)
{
    outlook->service = service;
    outlook->health = service_health(service);
    outlook->has_read = 0;
}

const struct counters *outlook_counters(struct outlook *outlook, size_t device_index)
{
    if (!(outlook->has_read >> device_index & 1))
        device_read_counters(outlook->service->devices[device_index],
                             &outlook->counters[device_index]);
    outlook->has_read |= UINT64_C(1) << device_index;
    return &outlook->counters[device_index];
}

static void on_sent(void *state, bool is_sent);

/* With the watchers' lock held. */
static void advance(struct watcher *watcher, struct outlook *outlook)
{
    if (watcher->is_sending)
        return;
    bool has_gone = watcher->has_gone || rpc_call_is_cancelled(watcher->call);
    struct rpc_buffer message = has_gone ? (struct rpc_buffer){0} : watcher->next(watcher, outlook);
    if (message.bytes) {
        watcher->is_sending = true;
        rpc_call_send(watcher->call, message, on_sent, watcher);
    } else if (has_gone || outlook->health.is_stopping) {
        LIST_REMOVE(watcher, in_service);
        rpc_call_reply(watcher->call, service_require_running(outlook->service), NULL);
        free(watcher);
    }
}

static void on_sent(void *state, bool is_sent)
{
    struct watcher *watcher = state;
    struct service *service = rpc_call_context(watcher->call);
    struct outlook outlook;
    uv_mutex_lock(&service->watchers_lock);
    watcher->is_sending = false;
    watcher->has_gone = !is_sent;
    outlook_open(&outlook, service);
    advance(watcher, &outlook);
    uv_mutex_unlock(&service->watchers_lock);
}

void watcher_start(struct rpc_call *call, struct watcher *watcher, next_message *next)
{
    struct service *service = rpc_call_context(call);
    if (!watcher) {
        rpc_call_reply(call, error_no_memory(), NULL);
        return;
    }
    rpc_call_drop_request(call);
    *watcher = (struct watcher){.call = call, .next = next, .is_sending = true};
    uv_mutex_lock(&service->watchers_lock);
    LIST_INSERT_HEAD(&service->watchers, watcher, in_service);
    uv_mutex_unlock(&service->watchers_lock);
    on_sent(watcher, true);
}

void watchers_update(struct service *service)
{
    struct outlook outlook;
    uv_mutex_lock(&service->watchers_lock);
    outlook_open(&outlook, service);
    for (struct watcher *watcher = LIST_FIRST(&service->watchers), *next; watcher; watcher = next) {
        next = LIST_NEXT(watcher, in_service);
        advance(watcher, &outlook);
    }
    uv_mutex_unlock(&service->watchers_lock);
}
