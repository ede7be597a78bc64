/* DeviceService: properties, statistics, trimming. */
#include <stdlib.h>

#include "server/service/encode.h"
#include "server/service/reply.h"
#include "server/service/watch.h"

/* With the lock held, for as long as the message is used. */
static PbDeviceProperties encode_properties(struct device *device)
{
#define COPY_PROPERTY(name, ...) to.name = from->name;
    struct properties *from = &device->backend->properties;
    PbDeviceProperties to = pb_device_properties();
    TEXT_PROPERTIES(COPY_PROPERTY)
    NUMBER_PROPERTIES(COPY_PROPERTY)
    FLAG_PROPERTIES(COPY_PROPERTY)
    to.index = device->config.index;
    to.kind = (Gpupool__V1__DeviceKind)from->kind;
    to.unavailable_reason = device->books.failure;
    return to;
}

static void add_device(struct reply *reply, struct device *device, const struct rpc_call *call,
                       size_t holder_count)
{
    struct counters counters;
    struct stats_view stats;
    struct holder holders[MAX_HOLDERS];
    struct holders_view holders_view;

    struct books *books = device_lock(device);
    PbDeviceProperties properties = encode_properties(device);
    books_read_counters(books, &counters);
    view_stats(&stats, device, &counters);
    view_tenants(&stats, device, call);

    PbDevice item = pb_device();
    item.properties = &properties;
    item.stats = &stats.message;
    item.extended = &stats.extended;
    item.cal = &stats.cal;
    item.n_holders = books_biggest_holders(books, viewer_of(call), HEAP_DEVICE, holders,
                                           min_u64(holder_count, MAX_HOLDERS));
    item.holders = view_holders(&holders_view, holders, item.n_holders);

    PbListDevicesResponse part = pb_list_devices_response();
    part.n_devices = 1;
    part.devices = (PbDevice *[]){&item};
    reply_add(reply, &part);
    device_unlock(device);
}

void handle_list_devices(struct rpc_call *call, const void *message)
{
    const PbListDevicesRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct reply reply = {0};
    for (size_t i = 0; i < service->device_count; i++)
        add_device(&reply, service->devices[i], call,
                   caller_of(call).role >= ROLE_USER ? request->holder_count : 0);
    PbListDevicesResponse rest = pb_list_devices_response();
    rest.node_name = service->node_name;
    rest.server_version = PROJECT_VERSION;
    rest.instance_id = service->instance_id;
    rest.tenant = caller_of(call).tenant->name;
    rest.role = (Gpupool__V1__Role)caller_of(call).role;
    reply_add(&reply, &rest);
    reply_send(call, NULL, &reply);
}

void handle_get_device_properties(struct rpc_call *call, const void *message)
{
    const PbGetDevicePropertiesRequest *request = message;
    struct device *device = NULL;
    struct reply reply = {0};
    gpupool_error *error = service_find(rpc_call_context(call), request->device, &device);
    if (!error) {
        device_lock(device);
        PbDeviceProperties properties = encode_properties(device);
        PbGetDevicePropertiesResponse whole = pb_get_device_properties_response();
        whole.properties = &properties;
        reply_add(&reply, &whole);
        device_unlock(device);
    }
    reply_send(call, error, &reply);
}

void handle_get_memory_stats(struct rpc_call *call, const void *message)
{
    const PbGetMemoryStatsRequest *request = message;
    struct device *device = NULL;
    struct stats_view stats;
    gpupool_error *error = service_find(rpc_call_context(call), request->device, &device);
    if (!error) {
        struct counters counters;
        books_read_counters(device_lock(device), &counters);
        view_stats(&stats, device, &counters);
        view_tenants(&stats, device, call);
        device_unlock(device);
    }
    PbGetMemoryStatsResponse reply = pb_get_memory_stats_response();
    reply.stats = &stats.message;
    if (request->brief) {
        stats.message.n_heaps = stats.message.n_tenants = 0;
    } else {
        reply.extended = &stats.extended;
        reply.cal = &stats.cal;
    }
    rpc_call_reply(call, error, &reply);
}

struct stats_watcher {
    struct watcher watcher;
    struct selection devices;
    size_t turn; /* So that a busy device cannot crowd out the others. */
    uint64_t min_interval;
    struct sent {
        uint64_t at, quota_bytes;
        struct counters counters;
    } last[];
};

static struct rpc_buffer next_stats(struct watcher *watcher, struct outlook *outlook)
{
    struct stats_watcher *own = CONTAINER_OF(watcher, struct stats_watcher, watcher);
    size_t count = own->devices.end - own->devices.first;
    uint64_t now = monotonic_ns();
    for (size_t tried = 0; tried < count; tried++) {
        size_t place = own->turn++ % count, index = own->devices.first + place;
        struct sent *last = &own->last[place];
        if (last->at && now - last->at < own->min_interval)
            continue;
        const struct counters *counters = outlook_counters(outlook, index);
        uint64_t quota_bytes = caller_of(watcher->call).tenant->quota_bytes;
        if (last->at && quota_bytes == last->quota_bytes &&
            memcmp(counters, &last->counters, sizeof *counters) == 0)
            continue;
        *last = (struct sent){now, quota_bytes, *counters};
        struct stats_view stats;
        struct device *device = outlook->service->devices[index];
        view_stats(&stats, device, counters);
        device_lock(device);
        view_tenants(&stats, device, watcher->call);
        device_unlock(device);
        PbWatchMemoryStatsResponse message = pb_watch_memory_stats_response();
        message.stats = &stats.message;
        return rpc_buffer_pack(&message);
    }
    return (struct rpc_buffer){0};
}

void handle_watch_memory_stats(struct rpc_call *call, const void *message)
{
    const PbWatchMemoryStatsRequest *request = message;
    uint64_t min_interval = PB_NANOSECONDS(request->min_interval);
    struct selection devices = {0};
    gpupool_error *error =
        min_interval == UINT64_MAX
            ? error_new(STATUS_INVALID_ARGUMENT, "the min_interval is negative or too long")
            : service_select(rpc_call_context(call), request->device, &devices);
    if (error) {
        rpc_call_reply(call, error, NULL);
        return;
    }
    struct stats_watcher *own =
        calloc(1, sizeof *own + (devices.end - devices.first) * sizeof *own->last);
    if (own) {
        own->devices = devices;
        own->min_interval = max_u64(min_interval, LEAST_WATCH_INTERVAL);
    }
    watcher_start(call, own ? &own->watcher : NULL, next_stats);
}

/* It visits the selected devices' threads in turn. */
struct trim {
    struct job job;
    struct rpc_call *call;
    struct device *device;
    struct selection left;
    uint64_t released_bytes;
};

static gpupool_error *run_trim(struct job *job)
{
    struct trim *trim = CONTAINER_OF(job, struct trim, job);
    device_settle(trim->device);
    uint64_t before = device_reserved_bytes(trim->device);
    gpupool_error *error = device_trim(trim->device, UINT64_MAX);
    trim->released_bytes += before - device_reserved_bytes(trim->device);
    return error;
}

static void continue_trim(struct job *job, gpupool_error *error)
{
    struct trim *trim = CONTAINER_OF(job, struct trim, job);
    if (!error && trim->left.first < trim->left.end) {
        struct service *service = rpc_call_context(trim->call);
        trim->device = service->devices[trim->left.first++];
        device_submit(trim->device, job);
        return;
    }
    PbTrimPoolResponse reply = pb_trim_pool_response();
    reply.released_bytes = trim->released_bytes;
    rpc_call_reply(trim->call, error, &reply);
    free(trim);
}

void handle_trim_pool(struct rpc_call *call, const void *message)
{
    const PbTrimPoolRequest *request = message;
    struct trim *trim = malloc(sizeof *trim);
    if (!trim) {
        rpc_call_reply(call, error_no_memory(), NULL);
        return;
    }
    *trim = (struct trim){.job = {.run = run_trim, .done = continue_trim}, .call = call};
    gpupool_error *error = service_select(rpc_call_context(call), request->device, &trim->left);
    rpc_call_drop_request(call);
    continue_trim(&trim->job, error);
}

void handle_reset_peak_stats(struct rpc_call *call, const void *message)
{
    const PbResetPeakStatsRequest *request = message;
    struct service *service = rpc_call_context(call);
    struct selection devices = {0};
    gpupool_error *error = service_select(service, request->device, &devices);
    for (size_t i = devices.first; i < devices.end; i++) {
        books_reset_peaks(device_lock(service->devices[i]));
        device_unlock(service->devices[i]);
    }
    PbResetPeakStatsResponse reply = pb_reset_peak_stats_response();
    rpc_call_reply(call, error, &reply);
}
