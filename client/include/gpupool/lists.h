/* Lists of what servers have.
 *
 * A list calls `visit` on the caller's thread for each item. The item, and all that it points to,
 * is the library's and lasts for that visit. A visitor returns 0 to go on and anything else to
 * stop; it may call the library. */
#ifndef GPUPOOL_LISTS_H
#define GPUPOOL_LISTS_H

#include "devices.h"
#include "leases.h"

#ifdef __cplusplus
extern "C" {
#endif

/* A lease, and what it holds of one heap. */
typedef struct gpupool_holder_info {
    size_t struct_size;
    uint64_t lease_id;
    uint64_t active_bytes;
    const gpupool_label *labels;
    size_t label_count;
    const char *tenant;
} gpupool_holder_info;

/* A sealed name that no lease holds, and what it takes of one heap. */
typedef struct gpupool_unheld_name_info {
    size_t struct_size;
    const char *name;
    uint64_t active_bytes;
    const char *tenant;
    uint64_t evictable;
} gpupool_unheld_name_info;

/* One tenant on one device. */
typedef struct gpupool_tenant_info {
    size_t struct_size;
    const char *tenant;
    uint64_t used_bytes;  /* Allocated on any heap, or reserved. */
    uint64_t quota_bytes; /* GPUPOOL_UNLIMITED without a quota. */
    uint64_t live_leases;
    uint64_t num_quota_refusals;
    uint64_t evictable_bytes; /* Of used_bytes, what gives way when the quota is needed. */
    uint64_t cache_bytes;     /* Its values in the cache, which are not part of used_bytes. */
} gpupool_tenant_info;

typedef struct gpupool_lease_info {
    size_t struct_size;
    uint64_t id;
    uint64_t ttl_ms;
    uint64_t expires_in_ms;
    int64_t created_at_ns; /* Since the Unix epoch. */
    const gpupool_label *labels;
    size_t label_count;
    uint64_t active_bytes;
    uint64_t requested_bytes;
    uint64_t allocation_count;
    const char *tenant;
    uint64_t reserve_bytes;
    uint64_t drawn_bytes; /* What the daemon holds under the reservation. */
    uint64_t external;
    uint64_t limit_bytes;
    uint64_t parent_lease_id;
    uint64_t measured;        /* Not 0: its use has been reported in the last 10 s. */
    uint64_t used_bytes;      /* Then, what it surely uses of its reservation, or beyond it. */
    uint64_t uncertain_bytes; /* What it may use besides. */
    const char *key;          /* Empty if it has none. */
    uint64_t has_token;       /* Not 0: it has guests. */
} gpupool_lease_info;

/* Another process on a GPU. */
typedef struct gpupool_process_info {
    size_t struct_size;
    uint64_t pid; /* As the daemon sees it. */
    const char *name;
    uint64_t used_bytes;
} gpupool_process_info;

typedef struct gpupool_device_info {
    size_t struct_size;
    size_t device; /* The ordinal. */
    const gpupool_device_properties *properties;
    const gpupool_memory_stats *stats;
    const gpupool_extended_stats *extended;
    const gpupool_cal_status *cal;
    const gpupool_heap_stats *const *heaps; /* Those that it has. */
    size_t heap_count;
    const gpupool_holder_info *const *holders; /* The five biggest of the device heap. */
    size_t holder_count;
    const gpupool_tenant_info *const *tenants; /* For a user, its own alone. */
    size_t tenant_count;
    const gpupool_unheld_name_info *const *unheld_names; /* Like the holders. */
    size_t unheld_name_count;
    const gpupool_lease_info *const *measured_leases; /* The five that use the most. */
    size_t measured_lease_count;
    const gpupool_process_info *const *processes; /* Likewise, and only for an admin. */
    size_t process_count;
} gpupool_device_info;

enum { GPUPOOL_ROLE_OBSERVER = 1, GPUPOOL_ROLE_USER = 2, GPUPOOL_ROLE_ADMIN = 3 };

typedef struct gpupool_server_info {
    size_t struct_size;
    const char *server;
    const gpupool_error *error; /* Why it gave no list; the rest is then empty. */
    const char *node_name;
    const char *server_version;
    uint64_t instance_id; /* Changes with each start that restores nothing from a vault. */
    const gpupool_device_info *const *devices;
    size_t device_count;
    uint64_t local; /* Not 0: it is reached by a unix socket or loopback, so it is on this host. */
    const char *tenant; /* Whom it takes this client for. */
    uint64_t role;
    uint64_t has_vault; /* Not 0: it was started with a vault, to keep its state over restarts. */
    const char *vault_shortfall; /* Why a restart would lose something all the same, or "". */
    uint64_t is_guest;    /* Not 0: the client's token is that of some leases, not of a tenant. */
    const char *dns_name; /* The NAME of the dns: entry that it is an address of, or "". */
} gpupool_server_info;

/* Asks all servers at once for their devices, and visits each server, reached or not. */
GPUPOOL_FALLIBLE gpupool_list_servers(gpupool_client *client,
                                      int (*visit)(const gpupool_server_info *, void *),
                                      void *context);

typedef struct gpupool_health_info {
    size_t struct_size;
    const char *server;
    const gpupool_error *error; /* Why it did not answer; the rest is then 0. */
    uint32_t ready;             /* It takes new work. */
    uint32_t live;              /* 0 when only a restart will cure it. */
} gpupool_health_info;

/* Asks all servers at once for their health, and visits each. */
GPUPOOL_FALLIBLE gpupool_list_health(gpupool_client *client,
                                     int (*visit)(const gpupool_health_info *, void *),
                                     void *context);

/* The tenant's leases on a device, in id order. Here and below, an admin gets every tenant's. */
GPUPOOL_FALLIBLE gpupool_list_leases(gpupool_client *client, size_t device,
                                     int (*visit)(const gpupool_lease_info *, void *),
                                     void *context);

/* A process's mapping, known by the lease through which it was made. That may have ended. */
typedef struct gpupool_mapping_info {
    size_t struct_size;
    uint64_t allocation_id;
    uint64_t active_bytes;
    uint64_t lease_id;
    const gpupool_label *labels;
    size_t label_count;
} gpupool_mapping_info;

typedef struct gpupool_revocation_info {
    size_t struct_size;
    uint64_t held_bytes;   /* What the lease and its children held. */
    uint64_t mapped_bytes; /* What they still map, which no server can take back. */
    uint64_t mapping_count;
    const gpupool_mapping_info *const *mappings; /* As many as fit one reply. */
    size_t listed_mapping_count;
} gpupool_revocation_info;

/* For an admin: ends any lease on the device's server. `visit` is called once, and may be NULL. */
GPUPOOL_FALLIBLE gpupool_lease_revoke(gpupool_client *client, size_t device, uint64_t lease_id,
                                      int (*visit)(const gpupool_revocation_info *, void *),
                                      void *context);

typedef struct gpupool_allocation_info {
    size_t struct_size;
    uint64_t id;
    uint64_t size_bytes;
    uint64_t active_bytes;
    uint64_t alignment;
    const char *label;
    const uint64_t *lease_ids;
    size_t lease_count;
    gpupool_heap heap;
    const char *element_type;
    uint64_t element_size;
    const char *tenant;
    const char *name; /* The name that publishes it, or "". */
    uint32_t mappable;
    uint32_t wrapped;
    uint32_t sealed;
    uint32_t orphaned;
    uint64_t mapping_count;
    const gpupool_mapping_info *const *mappings; /* Up to 8 of them. */
    size_t listed_mapping_count;
} gpupool_allocation_info;

/* The allocations on a device, in id order: one lease's, or with 0 all. */
GPUPOOL_FALLIBLE gpupool_list_allocations(gpupool_client *client, size_t device, uint64_t lease_id,
                                          int (*visit)(const gpupool_allocation_info *, void *),
                                          void *context);

typedef struct gpupool_name_info {
    size_t struct_size;
    uint64_t id;
    const char *name;
    const char *tenant;
    uint32_t sealed; /* If not, it is being written. */
    uint32_t keep;
    uint64_t writer_lease_id;
    const gpupool_label *labels; /* The writer's. */
    size_t label_count;
    int64_t created_at_ns; /* Since the Unix epoch. */
    uint64_t size_bytes;
    uint64_t active_bytes;
    uint64_t allocation_count;
    uint64_t metadata_bytes;
    uint64_t holder_count;
    uint64_t linger_ms;
    uint64_t expires_in_ms; /* GPUPOOL_UNLIMITED unless it is lingering. */
    uint64_t evictable;
} gpupool_name_info;

/* The names on a device, in id order. */
GPUPOOL_FALLIBLE gpupool_list_names(gpupool_client *client, size_t device,
                                    int (*visit)(const gpupool_name_info *, void *), void *context);

/* Visits just the name that is spelled so, if the device has it, and for an admin each tenant's.
 * It is one short call however many names there are, and it neither holds nor waits. */
GPUPOOL_FALLIBLE gpupool_name_lookup(gpupool_client *client, size_t device, const char *name,
                                     int (*visit)(const gpupool_name_info *, void *),
                                     void *context);

/* What a namespace of the cache has on one device. */
typedef struct gpupool_namespace_info {
    size_t struct_size;
    const char *name;
    const char *tenant;
    uint64_t entry_count;
    uint64_t size_bytes; /* The sum of its values' sizes. */
} gpupool_namespace_info;

/* The namespaces that have entries on a device. A server without a cache has none. */
GPUPOOL_FALLIBLE gpupool_list_namespaces(gpupool_client *client, size_t device,
                                         int (*visit)(const gpupool_namespace_info *, void *),
                                         void *context);

/* What a clear took from one server. */
typedef struct gpupool_clear_info {
    size_t struct_size;
    const char *server;
    const gpupool_error *error; /* Why it did not confirm; the rest is then 0. */
    uint64_t entry_count;
    uint64_t size_bytes;
} gpupool_clear_info;

/* Has all servers at once delete a namespace's entries, and then visits each, reached or not.
 * Unless every one confirms, it fails with the status of the first that did not, and the message
 * names them. It is safe to repeat. `visit` may be NULL. `tenant` is NULL for the caller's own, and
 * only an admin may name another. */
GPUPOOL_FALLIBLE gpupool_namespace_clear(gpupool_client *client, const char *name,
                                         const char *tenant,
                                         int (*visit)(const gpupool_clear_info *, void *),
                                         void *context);

/* An extent of physical memory, which has no allocation_id, or a block that lies on extents. */
typedef struct gpupool_layout_info {
    size_t struct_size;
    uint64_t offset; /* In the heap's addresses. */
    uint64_t size_bytes;
    uint64_t allocation_id;
    uint64_t lease_id;
    const char *label;
} gpupool_layout_info;

/* A heap's extents and blocks, in address order. */
GPUPOOL_FALLIBLE gpupool_list_layout(gpupool_client *client, size_t device, gpupool_heap heap,
                                     int (*visit)(const gpupool_layout_info *, void *),
                                     void *context);

enum {
    GPUPOOL_EVENT_REFUSED = 1,
    GPUPOOL_EVENT_LEASE_LOST = 2,
    GPUPOOL_EVENT_EVICTED = 3,
    GPUPOOL_EVENT_OVERRUN = 4,
};

typedef struct gpupool_event_info {
    size_t struct_size;
    uint64_t id;
    int64_t time_ns; /* Since the Unix epoch. */
    uint64_t kind;
    const char *reason; /* A status's name. */
    const char *message;
    uint64_t lease_id;
    const gpupool_label *labels;
    size_t label_count;
    uint64_t size_bytes; /* What was asked for, or what the lease or the name held or used. */
    gpupool_heap heap;
    const gpupool_holder_info *const *holders; /* The biggest of that heap at the time. */
    size_t holder_count;
    const char *tenant;
    const char *name; /* The one that was evicted, or "". The lease is then its writer. */
    /* Of a refusal: the biggest of that heap that the caller may see, and what all of them took. */
    const gpupool_unheld_name_info *const *unheld_names;
    size_t unheld_name_count;
    uint64_t unheld_bytes;
} gpupool_event_info;

/* A device's recent refusals, lost leases, evictions and overruns, oldest first. */
GPUPOOL_FALLIBLE gpupool_list_events(gpupool_client *client, size_t device,
                                     int (*visit)(const gpupool_event_info *, void *),
                                     void *context);

#ifdef __cplusplus
}
#endif

#endif
