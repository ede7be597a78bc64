#include "server/service/service.h"

#include <strings.h>

#include "common/random.h"
#include "common/text.h"
#include "common/units.h"
#include "server/device/clock.h"
#include "server/log.h"
#include "server/service/check.h"
#include "server/service/map_socket.h"
#include "server/service/metrics.h"
#include "server/service/watch.h"

#define UNARY(rpc) \
    { \
        path_##rpc, PB_TYPE(rpc##_request), handle_##rpc, RPC_UNARY \
    }

static const struct rpc_method methods[] = {
    UNARY(allocate),
    UNARY(free),
    UNARY(get_memory_stats),
    UNARY(renew_leases),
    {path_write, NULL, handle_write, RPC_STREAM},
    {path_read, PB_TYPE(read_request), handle_read, RPC_STREAM},
    UNARY(fill),
    {path_copy, PB_TYPE(copy_request), handle_copy, RPC_STREAM}, /* It may hold a buffer. */
    UNARY(acquire_lease),
    UNARY(release_lease),
    UNARY(revoke_lease),
    UNARY(hold),
    UNARY(create_map_ticket),
    {path_open_name, PB_TYPE(open_name_request), handle_open_name, RPC_STREAM},
    UNARY(seal_name),
    UNARY(list_names),
    UNARY(delete_name),
    UNARY(list_devices),
    UNARY(get_device_properties),
    UNARY(list_leases),
    UNARY(list_allocations),
    UNARY(trim_pool),
    UNARY(reset_peak_stats),
    UNARY(get_pool_layout),
    UNARY(list_events),
    {path_watch_memory_stats, PB_TYPE(watch_memory_stats_request), handle_watch_memory_stats,
     RPC_WATCH},
    {"/grpc.reflection.v1.ServerReflection/ServerReflectionInfo", NULL, handle_reflection,
     RPC_STREAM},
    {"/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo", NULL, handle_reflection,
     RPC_STREAM},
    {HEALTH_CHECK_PATH, &grpc__health__v1__health_check_request__descriptor, handle_health_check,
     RPC_UNARY},
    {HEALTH_WATCH_PATH, &grpc__health__v1__health_check_request__descriptor, handle_health_watch,
     RPC_WATCH},
};

_Static_assert(COUNT_OF(methods) <= MAX_METHODS, "raise MAX_METHODS");

gpupool_error *service_listen_beside(struct service *service, const struct address *address,
                                     gid_t group)
{
    struct sockaddr_un beside;
    if (packet_address(address->path, &beside))
        return map_sockets_listen(&service->map_sockets, service, &beside, group);
    log_warning("%s has no map socket: its path leaves no room for \".map\"", address->text);
    return NULL;
}

void service_begin_drain(struct service *service)
{
    service->is_draining = true;
}

bool service_holds_anything(struct service *service)
{
    bool holds = false;
    for (size_t i = 0; i < service->device_count; i++) {
        const struct books *books = device_lock(service->devices[i]);
        holds |= books->activity.live_leases || books->name_count;
        device_unlock(service->devices[i]);
    }
    return holds;
}

void service_init(struct service *service, struct access *access)
{
    *service = (struct service){.access = access, .instance_id = random_u64() % (MAX_ID - 1) + 1};
    uv_mutex_init(&service->requests_lock);
    uv_mutex_init(&service->watchers_lock);
    uv_mutex_init(&service->openers_lock);
    TAILQ_INIT(&service->openers);
}

static void forget_requests(struct service *service, uint64_t now)
{
    uv_mutex_lock(&service->requests_lock);
    for (struct tenant *tenant = access_tenants(service->access); tenant; tenant = tenant->next)
        requests_forget(&tenant->requests, now);
    uv_mutex_unlock(&service->requests_lock);
}

void service_destroy(struct service *service)
{
    map_sockets_close(service->map_sockets);
    while (service->device_count)
        device_close(service->devices[--service->device_count]);
    forget_requests(service, UINT64_MAX);
    uv_mutex_destroy(&service->openers_lock);
    uv_mutex_destroy(&service->requests_lock);
    uv_mutex_destroy(&service->watchers_lock);
}

struct rpc_server_config service_rpc_config(struct service *service)
{
    return (struct rpc_server_config){.methods = methods,
                                      .method_count = COUNT_OF(methods),
                                      .context = service,
                                      .clock = lease_clock_now,
                                      .observe = metrics_observe};
}

void service_tick(struct service *service)
{
    forget_requests(service, lease_clock_now());
    openers_update(service);
    watchers_update(service);
}

void service_begin_stop(struct service *service)
{
    service->is_draining = service->is_stopping = true;
    openers_update(service);
    watchers_update(service);
}

gpupool_error *service_require_running(const struct service *service)
{
    return service->is_draining ? error_new(STATUS_SHUTTING_DOWN, "the server is shutting down")
                                : NULL;
}

gpupool_error *service_select(const struct service *service, const char *name,
                              struct selection *out)
{
    char copy[80];
    text_copy(copy, sizeof copy, name);
    const char *wanted = text_trim(copy);
    if (!*wanted) {
        *out = (struct selection){0, service->device_count};
        return NULL;
    }
    uint64_t index = UINT64_MAX;
    parse_u64(wanted, &index);
    for (size_t i = 0; i < service->device_count; i++) {
        if (i == index || strcasecmp(wanted, device_uuid(service->devices[i])) == 0) {
            *out = (struct selection){i, i + 1};
            return NULL;
        }
    }
    TRY(check_text("the device", name, sizeof copy - 1));
    return error_new(STATUS_NOT_FOUND,
                     "there is no device \"%s\"; give a UUID, or an index below %zu", wanted,
                     service->device_count);
}

gpupool_error *service_find(const struct service *service, const char *name, struct device **out)
{
    struct selection selection = {0};
    TRY(service_select(service, name, &selection));
    if (selection.end - selection.first > 1)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "this server has %zu devices; name one by its index or UUID",
                         service->device_count);
    *out = service->devices[selection.first];
    return NULL;
}

gpupool_error *service_find_tenant(const struct rpc_call *call, const char *name,
                                   struct tenant **out)
{
    const struct service *service = rpc_call_context(call);
    struct caller caller = caller_of(call);
    *out = caller.tenant;
    if (!*name || strcmp(name, caller.tenant->name) == 0)
        return NULL;
    if (caller.role != ROLE_ADMIN)
        return error_new(STATUS_PERMISSION_DENIED,
                         "only an admin may act in another tenant's name");
    for (*out = access_tenants(service->access); *out; *out = (*out)->next)
        if (strcmp(name, (*out)->name) == 0)
            return NULL;
    TRY(check_text("the tenant", name, MAX_TENANT_NAME_BYTES));
    return error_new(STATUS_NOT_FOUND, "there is no tenant \"%s\"", text_escaped(name).text);
}
