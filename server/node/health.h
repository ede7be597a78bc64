/* Whether a node is ready for new clients, and whether it is live. It is not live only when a
 * restart is the cure. */
#pragma once

#include "server/node/node.h"

struct health {
    bool is_ready, is_live, is_stopping;
};

/* It examines the devices, which is how a hang comes to be noticed. */
struct health node_health(struct node *node);

enum probe { PROBE_UNKNOWN, PROBE_READINESS, PROBE_LIVENESS };
enum probe_result { PROBE_NOT_SERVING, PROBE_SERVING, PROBE_NOT_KNOWN };

enum probe_result health_probe(struct health health, enum probe probe);
