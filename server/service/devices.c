/* DeviceService. */
#include "common/text.h"
#include "server/service/reply.h"

/* One reading of a device, with the messages that point into it. */
struct snapshot {
    struct properties properties;
    PbTimestamp sampled_at;
    PbDeviceProperties pb_properties;
    PbMemoryStats pb_stats;
};

static void encode_properties(struct properties *from, PbDeviceProperties *to)
{
#define COPY_PROPERTY(name, ...) to->name = from->name;
    *to = pb_device_properties();
    to->kind = (Gpupool__V1__DeviceKind)from->kind;
    TEXT_PROPERTIES(COPY_PROPERTY)
    NUMBER_PROPERTIES(COPY_PROPERTY)
    FLAG_PROPERTIES(COPY_PROPERTY)
}

static void encode_counters(const struct counters *from, PbMemoryStats *to)
{
    *to = pb_memory_stats();
    DEVICE_COUNTERS(COUNTER_COPY)
}

static void take_snapshot(struct device *device, struct snapshot *out)
{
    struct counters counters;
    out->properties = device->backend->properties;
    struct books *books = device_lock(device);
    books_read_counters(books, &counters);
    text_copy(out->properties.unavailable_reason, sizeof out->properties.unavailable_reason,
              books->failure);
    device_unlock(device);

    encode_properties(&out->properties, &out->pb_properties);
    encode_counters(&counters, &out->pb_stats);
    out->sampled_at = pb_timestamp(wall_ns());
    out->pb_stats.sampled_at = &out->sampled_at;
    out->pb_stats.uuid = out->properties.uuid;
    out->pb_stats.index = out->pb_properties.index = device->config.index;
}

static gpupool_error *snapshot_named(struct rpc_call *call, const char *name, struct snapshot *out)
{
    struct device *device = NULL;
    TRY(service_find(rpc_call_context(call), name, &device));
    take_snapshot(device, out);
    return NULL;
}

void handle_list_devices(struct rpc_call *call, const void *message)
{
    struct service *service = rpc_call_context(call);
    struct reply reply = {0};
    (void)message;
    for (size_t i = 0; i < service->device_count; i++) {
        struct snapshot snapshot;
        take_snapshot(service->devices[i], &snapshot);
        PbDevice item = pb_device();
        item.properties = &snapshot.pb_properties;
        item.stats = &snapshot.pb_stats;
        PbListDevicesResponse part = pb_list_devices_response();
        part.n_devices = 1;
        part.devices = (PbDevice *[]){&item};
        reply_add(&reply, &part);
    }
    PbListDevicesResponse rest = pb_list_devices_response();
    rest.node_name = service->node_name;
    rest.server_version = PROJECT_VERSION;
    rest.instance_id = service->instance_id;
    reply_add(&reply, &rest);
    reply_send(call, NULL, &reply);
}

void handle_get_device_properties(struct rpc_call *call, const void *message)
{
    const PbGetDevicePropertiesRequest *request = message;
    struct snapshot snapshot;
    PbGetDevicePropertiesResponse reply = pb_get_device_properties_response();
    reply.properties = &snapshot.pb_properties;
    rpc_call_reply(call, snapshot_named(call, request->device, &snapshot), &reply);
}

void handle_get_memory_stats(struct rpc_call *call, const void *message)
{
    const PbGetMemoryStatsRequest *request = message;
    struct snapshot snapshot;
    PbGetMemoryStatsResponse reply = pb_get_memory_stats_response();
    reply.stats = &snapshot.pb_stats;
    rpc_call_reply(call, snapshot_named(call, request->device, &snapshot), &reply);
}
