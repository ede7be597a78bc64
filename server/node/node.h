/* A node is one daemon's devices, and all the state that its operations share. The files of this
 * folder are those operations. They know no transport: caller.h says how an adapter calls one.
 *
 * A stream's lock, or the watchers', is taken before a device's. Ending a call takes the sessions'
 * lock, so that comes after those two and after the dedup lock. No call ends while a device is
 * locked. The locks of the tickets and of the name waiters are never held with any of these. */
#pragma once

#include "server/device/device.h"
#include "server/node/call_counters.h"
#include "server/node/caller.h"
#include "server/node/name_waiters.h"
#include "server/node/session_table.h"
#include "server/node/tickets.h"

/* What the adapter that serves mappings registers, before any call arrives. */
struct mapping_hook {
    const char *socket_path; /* Where a ticket is redeemed. NULL if there is no such adapter. */
    void (*end_closed)(void *adapter);
    void *adapter;
};

struct node {
    /* These are set before any call arrives. */
    struct device *devices[MAX_DEVICES];
    size_t device_count;
    struct device
        *by_id_slot[ID_SLOTS]; /* The first device stands in for those that are missing. */
    struct deposits *deposits; /* NULL without --vault. */
    char unkept_reason[SHORTFALL_BYTES]; /* Why the vault cannot keep some device, or empty. */
    struct access *access;
    uint64_t instance_id;
    char name[256];
    struct mapping_hook mapping_hook;

    _Atomic bool is_stopping;
    _Atomic bool is_draining_for_good;
    _Atomic uint64_t drains_until; /* For an admin, on the lease clock. */
    _Atomic bool is_drained;       /* An admin has had it agree to discard its state and stop. */
    /* Two reasons why a new client could not connect. The second is NULL if nothing reports it. */
    _Atomic bool lacks_socket_file;
    const _Atomic bool *fails_connections;

    struct session_table sessions;
    struct tickets tickets;
    struct name_waiters name_waiters;
    uv_mutex_t dedup_lock; /* For every tenant's table. */
    uv_mutex_t watchers_lock;
    LIST_HEAD(, watcher) watchers;

    struct call_counters call_counters[OPERATION_COUNT];
};

bool node_is_draining(const struct node *node);
/* SHUTTING_DOWN while the node drains. */
gpupool_error *node_require_running(const struct node *node);

/* The device that a lease's or an allocation's id belongs to, if it is anyone's. */
static inline struct device *node_device_of(const struct node *node, uint64_t id)
{
    return node->by_id_slot[id % ID_SLOTS];
}

/* Devices by index, from `first` up to but not including `end`. A guest may not see them all. */
struct selection {
    size_t first, end;
};

/* Both take an index or a UUID. An empty name selects all devices, and finds the only one. */
gpupool_error *node_select_devices(const struct caller *caller, const char *name,
                                   struct selection *out);
gpupool_error *node_find_device(const struct caller *caller, const char *name, struct device **out);

/* The caller's own for an empty name. Only an admin may name another. */
gpupool_error *node_find_tenant(const struct caller *caller, const char *name, struct tenant **out);

/* For invariants: whether the calling thread has any device locked. */
static inline bool node_has_device_locked(const struct node *node)
{
    for (size_t i = 0; i < node->device_count; i++)
        if (holds_mutex(&node->devices[i]->lock))
            return true;
    return false;
}

/* Ends the mappings whose connections have closed. A client closes one before it frees the memory,
 * and after this that free leaves no orphan, however briefly. */
static inline void node_end_closed_mappings(const struct node *node)
{
    INVARIANT(!node_has_device_locked(node));
    if (node->mapping_hook.end_closed)
        node->mapping_hook.end_closed(node->mapping_hook.adapter);
}
