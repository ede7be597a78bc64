/* The operations that tell of changes. A watch has at most one message on its way, and the next is
 * made only when that has gone, from the state at that time. So the node holds no backlog.
 *
 * A `send` is called under a lock. Its callback comes later, and with no lock held. */
#pragma once

#include "server/node/health.h"
#include "server/node/stats.h"

typedef void stats_sender(void *call, const struct device_stats *stats, sent_callback *on_sent,
                          void *state);

/* A min_interval of UINT64_MAX is refused. */
void node_watch_memory_stats(const struct caller *caller, const char *device, uint64_t min_interval,
                             stats_sender *send);

typedef void health_sender(void *call, enum probe_result result, sent_callback *on_sent,
                           void *state);

void node_watch_health(const struct caller *caller, enum probe probe, health_sender *send);

/* Sends what is new, and ends the watches that are over. It examines the devices even if nobody
 * watches. */
void watchers_update(struct node *node);
