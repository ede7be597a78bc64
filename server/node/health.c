#include "server/node/health.h"

static bool takes_connections(const struct node *node)
{
    if (node->lacks_socket_file)
        return false;
    return !node->fails_connections || !*node->fails_connections;
}

struct health node_health(struct node *node)
{
    struct health health = {.is_live = true};
    for (size_t i = 0; i < node->device_count; i++) {
        struct device_health own = device_check_health(node->devices[i]);
        if (own.is_ready)
            health.is_ready = true;
        if (!own.is_live)
            health.is_live = false;
    }
    health.is_stopping = node->is_stopping;
    /* It stays live: a restart would lose the leases, which open connections can still use. */
    if (!takes_connections(node) || node_is_draining(node))
        health.is_ready = false;
    return health;
}

enum probe_result health_probe(struct health health, enum probe probe)
{
    if (probe == PROBE_UNKNOWN)
        return PROBE_NOT_KNOWN;
    bool is_serving = probe == PROBE_LIVENESS ? health.is_live : health.is_ready;
    return is_serving ? PROBE_SERVING : PROBE_NOT_SERVING;
}
