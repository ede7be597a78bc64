/* The handlers of DeviceService. */
#include "server/handlers/decode.h"
#include "server/handlers/encode.h"
#include "server/handlers/encode_stats.h"
#include "server/handlers/handlers.h"
#include "server/node/devices.h"
#include "server/node/drain.h"
#include "server/node/events.h"
#include "server/node/layout.h"
#include "server/node/vault_status.h"

static PbDeviceProperties encode_properties(const struct properties_info *properties)
{
#define COPY_TEXT(name, ...) to.name = (char *)from->name;
#define COPY_VALUE(name, ...) to.name = from->name;
    const struct properties *from = properties->fixed;
    PbDeviceProperties to = pb_device_properties();
    TEXT_PROPERTIES(COPY_TEXT)
    NUMBER_PROPERTIES(COPY_VALUE)
    FLAG_PROPERTIES(COPY_VALUE)
    to.index = properties->index;
    to.kind = (Gpupool__V1__DeviceKind)from->kind;
    to.unavailable_reason = (char *)properties->unavailable_reason;
    return to;
}

/* ---- ListDevices ---- */

/* Those who use the device through CUDA themselves. */
struct users_view {
    struct lease_view leases[MAX_HOLDERS];
    PbLease *lease_list[MAX_HOLDERS];
    PbProcess processes[MAX_OTHER_PROCESSES], *process_list[MAX_OTHER_PROCESSES];
};

static void view_users(struct users_view *view, const struct device_info *device, PbDevice *out)
{
    out->measured_leases = view->lease_list;
    out->n_measured_leases = device->measured_lease_count;
    for (size_t i = 0; i < device->measured_lease_count; i++)
        view->lease_list[i] = view_lease(&view->leases[i], &device->measured_leases[i]);

    out->processes = view->process_list;
    out->n_processes = device->process_count;
    for (size_t i = 0; i < device->process_count; i++) {
        PbProcess *process = &view->processes[i];
        *process = pb_process();
        process->pid = device->processes[i].pid;
        process->name = (char *)device->processes[i].name;
        process->used_bytes = device->processes[i].used_bytes;
        view->process_list[i] = process;
    }
}

static void add_device(struct reply *reply, const struct device_info *device)
{
    struct stats_view stats;
    struct holders_view holders;
    struct users_view users;
    PbDeviceProperties properties = encode_properties(&device->properties);
    view_stats(&stats, &device->stats);
    view_holders(&holders, &device->holders);

    PbDevice item = pb_device();
    item.properties = &properties;
    item.stats = &stats.message;
    item.extended = &stats.extended;
    item.cal = &stats.cal;
    item.n_holders = device->holders.lease_count;
    item.holders = holders.lease_list;
    item.n_unheld_names = device->holders.name_count;
    item.unheld_names = holders.name_list;
    view_users(&users, device, &item);

    PbListDevicesResponse response = pb_list_devices_response();
    response.n_devices = 1;
    response.devices = (PbDevice *[]){&item};
    reply_add(reply, &response);
}

void handle_list_devices(const struct caller *caller, const void *message)
{
    const PbListDevicesRequest *request = message;
    struct reply reply = {0};
    gpupool_error *error = node_list_devices(caller, request->holder_count, add_device, &reply);

    struct vault_status vault = node_vault_status(caller->node);
    PbListDevicesResponse response = pb_list_devices_response();
    response.has_vault = vault.is_configured;
    response.vault_shortfall = vault.shortfall;
    response.node_name = caller->node->name;
    response.server_version = PROJECT_VERSION;
    response.instance_id = caller->node->instance_id;
    response.tenant = caller->tenant->name;
    response.is_guest = caller->guest.id != 0;
    response.role = (Gpupool__V1__Role)caller->role;
    reply_add(&reply, &response);
    caller_finish(caller, error, &reply);
}

/* ---- GetDeviceProperties ---- */

static void add_properties(struct reply *reply, const struct properties_info *properties)
{
    PbDeviceProperties item = encode_properties(properties);
    PbGetDevicePropertiesResponse response = pb_get_device_properties_response();
    response.properties = &item;
    reply_add(reply, &response);
}

void handle_get_device_properties(const struct caller *caller, const void *message)
{
    const PbGetDevicePropertiesRequest *request = message;
    struct reply reply = {0};
    gpupool_error *error =
        node_get_device_properties(caller, request->device, add_properties, &reply);
    caller_finish(caller, error, &reply);
}

/* ---- Statistics ---- */

void handle_get_memory_stats(const struct caller *caller, const void *message)
{
    const PbGetMemoryStatsRequest *request = message;
    struct device_stats stats;
    gpupool_error *error = node_get_memory_stats(caller, request->device, &stats);
    if (error) {
        caller_reply(caller, error, NULL);
        return;
    }
    struct stats_view view;
    PbGetMemoryStatsResponse response = pb_get_memory_stats_response();
    response.stats = &view.message;
    if (request->brief) {
        view_brief_stats(&view, &stats);
    } else {
        view_stats(&view, &stats);
        response.extended = &view.extended;
        response.cal = &view.cal;
    }
    caller_reply(caller, NULL, &response);
}

void handle_reset_peak_stats(const struct caller *caller, const void *message)
{
    const PbResetPeakStatsRequest *request = message;
    caller_finish(caller, node_reset_peak_stats(caller, request->device), NULL);
}

/* ---- TrimPool ---- */

static void add_released(struct reply *reply, uint64_t released_bytes)
{
    PbTrimPoolResponse response = pb_trim_pool_response();
    response.released_bytes = released_bytes;
    reply_add(reply, &response);
}

void handle_trim_pool(const struct caller *caller, const void *message)
{
    const PbTrimPoolRequest *request = message;
    node_trim_pool(caller, request->device, add_released);
}

/* ---- GetPoolLayout ---- */

static void add_extent(struct reply *reply, uint64_t offset, uint64_t size_bytes)
{
    PbExtent item = pb_extent();
    item.offset = offset;
    item.size_bytes = size_bytes;
    PbGetPoolLayoutResponse response = pb_get_pool_layout_response();
    response.n_extents = 1;
    response.extents = (PbExtent *[]){&item};
    reply_add(reply, &response);
}

static void add_block(struct reply *reply, const struct block_info *block)
{
    PbBlock item = pb_block();
    item.offset = block->offset;
    item.size_bytes = block->size_bytes;
    item.allocation_id = block->allocation_id;
    item.lease_id = block->lease_id;
    item.label = (char *)block->label;
    PbGetPoolLayoutResponse response = pb_get_pool_layout_response();
    response.n_blocks = 1;
    response.blocks = (PbBlock *[]){&item};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_layout_token, GetPoolLayout, get_pool_layout)

void handle_get_pool_layout(const struct caller *caller, const void *message)
{
    const PbGetPoolLayoutRequest *request = message;
    struct layout_request decoded = {.page = DECODE_PAGE(request, add_layout_token),
                                     .heap_number = (uint32_t)request->heap,
                                     .add_extent = add_extent,
                                     .add_block = add_block};
    node_get_pool_layout(caller, &decoded);
}

/* ---- ListEvents ---- */

static void add_event(struct reply *reply, const struct event_info *event)
{
    struct labels_view labels;
    struct holders_view holders;
    view_holders(&holders, &event->holders);
    PbTimestamp time = pb_timestamp(event->time);
    PbEvent item = pb_event();
    item.id = event->id;
    item.device = (char *)event->device;
    item.time = &time;
    item.kind = (Gpupool__V1__EventKind)event->kind;
    item.reason = (char *)status_name(event->error->status);
    item.message = (char *)event->error->message;
    item.lease_id = event->subject.id;
    item.size_bytes = event->subject.bytes;
    item.heap = encode_heap(event->heap);
    item.tenant = (char *)event->subject.tenant->name;
    item.n_holders = event->holders.lease_count;
    item.holders = holders.lease_list;
    item.name = (char *)event->name;
    item.n_unheld_names = event->holders.name_count;
    item.unheld_names = holders.name_list;
    item.unheld_bytes = event->unheld_bytes;
    VIEW_LABELS(&labels, event->subject.labels, &item);

    PbListEventsResponse response = pb_list_events_response();
    response.n_events = 1;
    response.events = (PbEvent *[]){&item};
    reply_add(reply, &response);
}

DEFINE_ADD_TOKEN(add_events_token, ListEvents, list_events)

void handle_list_events(const struct caller *caller, const void *message)
{
    const PbListEventsRequest *request = message;
    node_list_events(caller, DECODE_PAGE(request, add_events_token), add_event);
}

/* ---- Drain ---- */

void handle_drain(const struct caller *caller, const void *message)
{
    const PbDrainRequest *request = message;
    struct holdings left = {0};
    gpupool_error *error =
        node_drain(caller, PB_NANOSECONDS(request->duration), request->force, &left);

    PbDrainResponse response = pb_drain_response();
    response.stopping = caller->node->is_drained;
    response.lease_count = left.lease_count;
    response.name_count = left.name_count;
    caller_reply(caller, error, &response);
}
