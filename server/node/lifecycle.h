/* A node from its start to its end: it runs, drains, stops and is destroyed. For one thread. */
#pragma once

#include "server/node/node.h"

void node_init(struct node *node, struct access *access, const char *name);
/* In the order of their indexes. */
void node_add_device(struct node *node, struct device *device);

/* For a device's restore: how it finds its tenants, and hands over the answers to remember. */
struct tenant_hooks node_tenant_hooks(struct node *node);

/* To be called several times a second. It keeps the lease clock going, and ends what is overdue. */
void node_tick(struct node *node);

/* It drains, and ends its watches and the calls that wait for a name. */
void node_begin_stop(struct node *node);

/* Closes the devices. No call may be in progress, and no mapping open. */
void node_destroy(struct node *node);
