#include "client/cli/support/device_format.h"

#include <string.h>

#include "client/cli/support/json.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/output.h"
#include "common/properties.h"
#include "common/units.h"

static const char *kind_name(const gpupool_device_properties *properties)
{
    if (properties->kind == GPUPOOL_DEVICE_CPU)
        return "cpu";
    if (properties->kind == GPUPOOL_DEVICE_CUDA)
        return "cuda";
    return "unspecified";
}

const char *name_of_transport(gpupool_transport transport)
{
    if (transport == GPUPOOL_TRANSPORT_SHARED_MEMORY)
        return "shared_memory";
    if (transport == GPUPOOL_TRANSPORT_DIRECT)
        return "direct";
    return "grpc";
}

static void set_properties(json_t *item, const gpupool_device_properties *properties)
{
#define SET_TEXT(name, bytes) set_text(item, #name, properties->name);
#define SET_NUMBER(name, type) set_number(item, #name, (uint64_t)properties->name);
#define SET_FLAG(name) set_flag(item, #name, properties->name);
    set_number(item, "index", properties->index);
    set_text(item, "kind", kind_name(properties));
    TEXT_PROPERTIES(SET_TEXT)
    NUMBER_PROPERTIES(SET_NUMBER)
    FLAG_PROPERTIES(SET_FLAG)
}

#define SET_COUNTER(name, kind, help) set_number(item, #name, from->name);

static json_t *heap_json(const gpupool_heap_stats *from)
{
    json_t *item = new_object();
    set_text(item, "heap", name_of_heap(from->heap));
    HEAP_COUNTERS(SET_COUNTER)
    return item;
}

static json_t *tenant_json(const gpupool_tenant_info *tenant)
{
    json_t *item = new_object();
    set_text(item, "tenant", tenant->tenant);
    set_number(item, "used_bytes", tenant->used_bytes);
    set_number(item, "evictable_bytes", tenant->evictable_bytes);
    set_number(item, "cache_bytes", tenant->cache_bytes);
    set_limit(item, "quota_bytes", tenant->quota_bytes);
    set_number(item, "live_leases", tenant->live_leases);
    set_number(item, "num_quota_refusals", tenant->num_quota_refusals);
    return item;
}

/* The jobs and processes that take the device's memory from CUDA, and not from the daemon. */
static void set_direct_users(json_t *item, const gpupool_device_info *device)
{
    json_t *leases = new_array(), *processes = new_array();
    for (size_t i = 0; i < device->measured_lease_count; i++)
        json_array_append_new(leases, lease_json(device->properties, device->measured_leases[i]));
    json_object_set_new(item, "measured_leases", leases);
    for (size_t i = 0; i < device->process_count; i++) {
        json_t *process = new_object();
        set_number(process, "pid", device->processes[i]->pid);
        set_text(process, "name", device->processes[i]->name);
        set_number(process, "used_bytes", device->processes[i]->used_bytes);
        json_array_append_new(processes, process);
    }
    json_object_set_new(item, "processes", processes);
}

void set_stats(json_t *item, const gpupool_device_info *device)
{
    const gpupool_memory_stats *from = device->stats;
    json_t *heaps = new_array(), *tenants = new_array();
    set_number(item, "index", device->properties->index);
    set_text(item, "uuid", device->properties->uuid);
    set_text(item, "sampled_at", format_time((uint64_t)from->sampled_at_ns).text);
    DEVICE_COUNTERS(SET_COUNTER)
    for (size_t i = 0; i < device->heap_count; i++)
        json_array_append_new(heaps, heap_json(device->heaps[i]));
    json_object_set_new(item, "heaps", heaps);
    set_number(item, "allowance_bytes", from->allowance_bytes);
    for (size_t i = 0; i < device->tenant_count; i++)
        json_array_append_new(tenants, tenant_json(device->tenants[i]));
    json_object_set_new(item, "tenants", tenants);
    set_direct_users(item, device);
}

json_t *device_json(const gpupool_server_info *server, const gpupool_device_info *device)
{
    json_t *item = output_item(server->server);
    set_properties(item, device->properties);
    set_stats(item, device);
    set_text(item, "node_name", server->node_name);
    set_text(item, "server_version", server->server_version);
    set_number(item, "instance_id", server->instance_id);
    set_flag(item, "is_guest", server->is_guest);
    set_flag(item, "has_vault", server->has_vault);
    set_text(item, "vault_shortfall", server->vault_shortfall);
    return item;
}

bool has_tenants(const gpupool_device_info *device)
{
    return device->tenant_count > 1 ||
           (device->tenant_count == 1 && (device->tenants[0]->quota_bytes != GPUPOOL_UNLIMITED ||
                                          strcmp(device->tenants[0]->tenant, "default") != 0));
}

uint64_t device_heap_bytes(const gpupool_device_info *device)
{
    return device->heap_count ? device->heaps[0]->total_bytes : 0;
}

void warn_if_unavailable(const gpupool_device_properties *properties)
{
    char subject[sizeof properties->server + 48];
    (void)snprintf(subject, sizeof subject, "%s: device %u is unavailable", properties->server,
                   properties->index);
    if (properties->unavailable_reason[0])
        output_warning(subject, properties->unavailable_reason);
}
