/* Streams that tell of changes. One has at most one message on its way, and the next is made only
 * when that has gone, from the state at that time. So the server holds no backlog. */
#pragma once

#include "server/service/service.h"

/* Just under the tick at which changes are noticed. */
#define LEAST_WATCH_INTERVAL (90 * MILLISECOND)

/* The state at one moment, read once for however many watchers. */
struct outlook {
    struct service *service;
    struct health health;
    uint64_t has_read; /* A bit for each device. */
    struct counters counters[MAX_DEVICES];
};

const struct counters *outlook_counters(struct outlook *outlook, size_t device_index);

struct watcher;

/* The next message, or none if there is nothing new. */
typedef struct rpc_buffer next_message(struct watcher *watcher, struct outlook *outlook);

/* It starts a block from malloc, which is freed when the stream ends. */
struct watcher {
    struct rpc_call *call;
    next_message *next;
    bool is_sending, has_gone;
    LIST_ENTRY(watcher) in_service;
};

/* A NULL watcher answers that there is no memory. */
void watcher_start(struct rpc_call *call, struct watcher *watcher, next_message *next);
void watchers_update(struct service *service);
