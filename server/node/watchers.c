#include "server/node/watchers.h"

#include <stdlib.h>
#include <string.h>

/* Just under the tick at which changes are noticed. */
#define LEAST_WATCH_INTERVAL (90 * MILLISECOND)

/* The state at one moment, read once for however many watchers. */
struct watch_snapshot {
    struct health health;
    bool has_counters[MAX_DEVICES];
    struct counters counters[MAX_DEVICES];
};

/* It starts a block from malloc, which is freed when the stream ends. */
struct watcher {
    struct caller caller;
    /* False if there is nothing new. */
    bool (*send_news)(struct watcher *watcher, struct watch_snapshot *snapshot);
    bool is_sending, has_gone;
    LIST_ENTRY(watcher) in_node;
};

/* ---- Any watch ---- */

static void snapshot_open(struct watch_snapshot *snapshot, struct node *node)
{
    snapshot->health = node_health(node);
    memset(snapshot->has_counters, false, sizeof snapshot->has_counters);
}

static const struct counters *snapshot_counters(struct watch_snapshot *snapshot,
                                                struct device *device)
{
    size_t index = device->config.index;
    if (!snapshot->has_counters[index])
        device_read_counters(device, &snapshot->counters[index]);
    snapshot->has_counters[index] = true;
    return &snapshot->counters[index];
}

static void advance(struct watcher *watcher, struct watch_snapshot *snapshot)
{
    const struct caller *caller = &watcher->caller;
    INVARIANT(holds_mutex(&caller->node->watchers_lock));
    if (watcher->is_sending)
        return;
    bool has_gone = watcher->has_gone || caller_is_cancelled(caller);
    if (!has_gone && watcher->send_news(watcher, snapshot)) {
        watcher->is_sending = true;
    } else if (has_gone || snapshot->health.is_stopping) {
        LIST_REMOVE(watcher, in_node);
        caller->transport->finish(caller->call, node_require_running(caller->node), NULL);
        free(watcher);
    }
}

static void advance_alone(struct watcher *watcher)
{
    struct watch_snapshot snapshot;
    snapshot_open(&snapshot, watcher->caller.node);
    advance(watcher, &snapshot);
}

static void on_sent(void *state, bool is_sent)
{
    struct watcher *watcher = state;
    struct node *node = watcher->caller.node;
    uv_mutex_lock(&node->watchers_lock);
    INVARIANT(watcher->is_sending);
    watcher->is_sending = false;
    watcher->has_gone = !is_sent;
    advance_alone(watcher);
    uv_mutex_unlock(&node->watchers_lock);
}

static void start(struct watcher *watcher)
{
    struct node *node = watcher->caller.node;
    caller_drop_request(&watcher->caller);
    uv_mutex_lock(&node->watchers_lock);
    LIST_INSERT_HEAD(&node->watchers, watcher, in_node);
    advance_alone(watcher);
    uv_mutex_unlock(&node->watchers_lock);
}

void watchers_update(struct node *node)
{
    struct watch_snapshot snapshot;
    uv_mutex_lock(&node->watchers_lock);
    snapshot_open(&snapshot, node);
    struct watcher *watcher = LIST_FIRST(&node->watchers);
    while (watcher) {
        struct watcher *next = LIST_NEXT(watcher, in_node);
        advance(watcher, &snapshot);
        watcher = next;
    }
    uv_mutex_unlock(&node->watchers_lock);
}

/* ---- Statistics ---- */

struct stats_watcher {
    struct watcher watcher;
    stats_sender *send;
    struct selection devices;
    size_t turn; /* So that a busy device cannot crowd out the others. */
    uint64_t min_interval;
    struct sent_stats {
        uint64_t at, quota_bytes;
        struct counters counters;
    } last[];
};

static bool send_stats(struct watcher *watcher, struct watch_snapshot *snapshot)
{
    struct stats_watcher *own = CONTAINER_OF(watcher, struct stats_watcher, watcher);
    const struct caller *caller = &watcher->caller;
    size_t count = own->devices.end - own->devices.first;
    uint64_t now = monotonic_ns();
    for (size_t tried = 0; tried < count; tried++) {
        size_t position = own->turn++ % count;
        struct device *device = caller->node->devices[own->devices.first + position];
        struct sent_stats *last = &own->last[position];
        if (!caller_sees_device(caller, device->config.index) ||
            (last->at && now - last->at < own->min_interval))
            continue;
        const struct counters *counters = snapshot_counters(snapshot, device);
        uint64_t quota_bytes = caller->tenant->quota_bytes;
        if (last->at && quota_bytes == last->quota_bytes &&
            memcmp(counters, &last->counters, sizeof *counters) == 0)
            continue;
        *last = (struct sent_stats){now, quota_bytes, *counters};

        struct device_stats stats;
        stats.counters = *counters;
        device_enter(device);
        stats_complete(&stats, caller, device);
        device_leave(device);
        own->send(caller->call, &stats, on_sent, watcher);
        return true;
    }
    return false;
}

static gpupool_error *start_stats(const struct caller *caller, const char *device,
                                  uint64_t min_interval, stats_sender *send)
{
    struct selection devices = {0};
    if (min_interval == UINT64_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the min_interval is negative or too long");
    TRY(node_select_devices(caller, device, &devices));
    struct stats_watcher *own =
        calloc(1, sizeof *own + (devices.end - devices.first) * sizeof *own->last);
    if (!own)
        return error_no_memory();
    own->watcher = (struct watcher){.caller = *caller, .send_news = send_stats};
    own->send = send;
    own->devices = devices;
    own->min_interval = max_u64(min_interval, LEAST_WATCH_INTERVAL);
    start(&own->watcher);
    return NULL;
}

void node_watch_memory_stats(const struct caller *caller, const char *device, uint64_t min_interval,
                             stats_sender *send)
{
    gpupool_error *error = start_stats(caller, device, min_interval, send);
    if (error)
        caller_finish(caller, error, NULL);
}

/* ---- Health ---- */

struct health_watcher {
    struct watcher watcher;
    health_sender *send;
    enum probe probe;
    bool has_sent;
    enum probe_result last;
};

static bool send_health(struct watcher *watcher, struct watch_snapshot *snapshot)
{
    struct health_watcher *own = CONTAINER_OF(watcher, struct health_watcher, watcher);
    enum probe_result result = health_probe(snapshot->health, own->probe);
    if (own->has_sent && result == own->last)
        return false;
    own->has_sent = true;
    own->last = result;
    own->send(watcher->caller.call, result, on_sent, watcher);
    return true;
}

void node_watch_health(const struct caller *caller, enum probe probe, health_sender *send)
{
    struct health_watcher *own = malloc(sizeof *own);
    if (!own) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    *own = (struct health_watcher){
        .watcher = {.caller = *caller, .send_news = send_health}, .send = send, .probe = probe};
    start(&own->watcher);
}
