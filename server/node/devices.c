#include "server/node/devices.h"

#include <stdlib.h>

static struct properties_info describe_properties(const struct device *device)
{
    INVARIANT(holds_mutex(&device->lock));
    return (struct properties_info){.index = device->config.index,
                                    .fixed = &device->backend->properties,
                                    .unavailable_reason = device_unavailable_reason(device)};
}

gpupool_error *node_get_device_properties(const struct caller *caller, const char *device,
                                          properties_visitor *add_properties, struct reply *reply)
{
    struct device *found = NULL;
    TRY(node_find_device(caller, device, &found));
    device_enter(found);
    struct properties_info info = describe_properties(found);
    add_properties(reply, &info);
    device_leave(found);
    return NULL;
}

/* ---- ListDevices ---- */

static void describe_users(const struct caller *caller, struct device *device, size_t most,
                           struct device_info *out)
{
    struct scope scope = caller_scope(caller);
    struct ledger *ledger = &device->ledger;
    struct holders_info *holders = &out->holders;
    size_t most_leases = min_u64(most, MAX_HOLDERS);
    holders->lease_count =
        ledger_biggest_holders(ledger, scope, HEAP_DEVICE, holders->leases, most_leases);
    holders->name_count =
        unheld_names_biggest(ledger, scope, HEAP_DEVICE, holders->names, most_leases);

    struct holder_summary measured[MAX_HOLDERS];
    out->measured_lease_count = usage_reports_biggest(ledger, scope, measured, most_leases);
    for (size_t i = 0; i < out->measured_lease_count; i++)
        out->measured_leases[i] =
            describe_lease(device, lease_find(ledger, ALL_TENANTS, measured[i].id));

    out->processes = device->other_processes.items;
    out->process_count = 0;
    if (caller->role == ROLE_ADMIN)
        out->process_count = min_u64(most, device->other_processes.count);
}

gpupool_error *node_list_devices(const struct caller *caller, size_t holder_count,
                                 device_visitor *add_device, struct reply *reply)
{
    if (caller->role < ROLE_USER)
        holder_count = 0;
    for (size_t i = 0; i < caller->node->device_count; i++) {
        struct device *device = caller->node->devices[i];
        struct device_info info;
        if (!caller_sees_device(caller, i))
            continue;
        ledger_read_counters(device_enter(device), &info.stats.counters);
        stats_complete(&info.stats, caller, device);
        info.properties = describe_properties(device);
        describe_users(caller, device, holder_count, &info);
        add_device(reply, &info);
        device_leave(device);
    }
    return NULL;
}

/* ---- TrimPool ---- */

/* It visits the selected devices' threads in turn. */
struct trim_call {
    struct job job;
    struct caller caller;
    struct device *device;
    struct selection left;
    uint64_t released_bytes;
    void (*add_released)(struct reply *reply, uint64_t released_bytes);
};

static gpupool_error *run_trim(struct job *job)
{
    struct trim_call *call = CONTAINER_OF(job, struct trim_call, job);
    TRY(device_await_all_reclaiming(call->device));
    uint64_t before = device_reserved_bytes(call->device);
    gpupool_error *error = device_trim(call->device, UINT64_MAX);
    call->released_bytes += before - device_reserved_bytes(call->device);
    return error;
}

static void continue_trim(struct job *job, gpupool_error *error)
{
    struct trim_call *call = CONTAINER_OF(job, struct trim_call, job);
    if (!error && call->left.first < call->left.end) {
        call->device = call->caller.node->devices[call->left.first++];
        device_submit(call->device, job);
        return;
    }
    struct reply reply = {0};
    if (!error)
        call->add_released(&reply, call->released_bytes);
    caller_finish(&call->caller, error, &reply);
    free(call);
}

void node_trim_pool(const struct caller *caller, const char *device,
                    void (*add_released)(struct reply *reply, uint64_t released_bytes))
{
    INVARIANT(caller->role == ROLE_ADMIN);
    struct trim_call *call = malloc(sizeof *call);
    if (!call) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    *call = (struct trim_call){
        .job = {.in_queue.tenant = caller->tenant, .run = run_trim, .done = continue_trim},
        .caller = *caller,
        .add_released = add_released};
    gpupool_error *error = node_select_devices(caller, device, &call->left);
    caller_drop_request(caller);
    continue_trim(&call->job, error);
}

/* ---- ResetPeakStats ---- */

gpupool_error *node_reset_peak_stats(const struct caller *caller, const char *device)
{
    struct selection selection = {0};
    INVARIANT(caller->role == ROLE_ADMIN);
    TRY(node_select_devices(caller, device, &selection));
    for (size_t i = selection.first; i < selection.end; i++) {
        ledger_reset_peaks(device_enter(caller->node->devices[i]));
        device_leave(caller->node->devices[i]);
    }
    return NULL;
}
