/* The daemon's RPCs. A handler decodes, validates, calls a device and encodes. */
#pragma once

#include "common/messages.h"
#include "common/rpc/server.h"
#include "server/device/device.h"
#include "server/trust/access.h"

enum { MAX_METHODS = 48, LATENCY_BUCKETS = 12 };

struct rpc_counters {
    _Atomic uint64_t by_latency[LATENCY_BUCKETS + 1], by_status[STATUS_COUNT], nanoseconds;
};

struct service {
    struct device *devices[MAX_DEVICES];
    size_t device_count;
    struct access *access;
    uint64_t instance_id;
    char node_name[256];
    _Atomic bool is_draining, is_stopping;

    struct map_sockets *map_sockets;
    uv_mutex_t requests_lock; /* For every tenant's. */
    uv_mutex_t openers_lock;  /* Taken before a device's. */
    TAILQ_HEAD(, opener) openers;

    uv_mutex_t watchers_lock;
    LIST_HEAD(, watcher) watchers;

    struct rpc_counters rpc_counters[MAX_METHODS];
};

/* ---- service.c ---- */

void service_init(struct service *service, struct access *access);
/* Once the devices are open: adds the map socket that goes with one of the daemon's unix sockets.
 */
gpupool_error *service_listen_beside(struct service *service, const struct address *address,
                                     gid_t group);

/* Closes the devices. No call may be in progress. */
void service_destroy(struct service *service);

/* The caller adds the hooks of trust/access.h. */
struct rpc_server_config service_rpc_config(struct service *service);

/* To be called several times a second. It keeps the lease clock going. */
void service_tick(struct service *service);

/* From now on it takes no new memory and is not ready. All else goes on working. */
void service_begin_drain(struct service *service);
/* Whether any lease or name is left. */
bool service_holds_anything(struct service *service);
/* It drains, and ends its watch streams and waits. */
void service_begin_stop(struct service *service);
gpupool_error *service_require_running(const struct service *service);

/* The device that a lease's or an allocation's id belongs to, if it is anyone's. */
static inline struct device *service_device_of(const struct service *service, uint64_t id)
{
    return service->devices[id % service->device_count];
}

/* Devices by index, from `first` up to but not including `end`. */
struct selection {
    size_t first, end;
};

/* By index or UUID. An empty name selects them all; for `find` it means the only one. */
gpupool_error *service_select(const struct service *service, const char *name,
                              struct selection *out);
gpupool_error *service_find(const struct service *service, const char *name, struct device **out);

/* The caller's own for an empty name. Only an admin may name another. */
gpupool_error *service_find_tenant(const struct rpc_call *call, const char *name,
                                   struct tenant **out);

/* Whose leases, memory and names the caller may see and use. */
static inline const struct tenant *viewer_of(const struct rpc_call *call)
{
    struct caller caller = caller_of(call);
    return caller.role == ROLE_ADMIN ? ANYONE : caller.tenant;
}

static inline char *device_uuid(const struct device *device)
{
    return device->backend->properties.uuid;
}

/* ---- handlers ---- */

#define HANDLER(service, Rpc, rpc) void handle_##rpc(struct rpc_call *call, const void *message);
RPC_LIST(HANDLER)
void handle_health_check(struct rpc_call *call, const void *message);
void handle_health_watch(struct rpc_call *call, const void *message);
void handle_reflection(struct rpc_call *call, const void *message);

/* ---- names.c ---- */

/* Answers the calls of OpenName that need wait no longer. */
void openers_update(struct service *service);

/* ---- health.c ---- */

struct health {
    bool is_ready, is_live, is_stopping;
};
struct health service_health(struct service *service);
