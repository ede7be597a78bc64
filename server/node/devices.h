/* The operations on whole devices: describing them, trimming their pools and resetting peaks. */
#pragma once

#include "server/node/info.h"
#include "server/node/stats.h"

struct properties_info {
    uint32_t index;
    const struct properties *fixed;
    const char *unavailable_reason; /* Empty for a device that works. */
};

typedef void properties_visitor(struct reply *reply, const struct properties_info *properties);

gpupool_error *node_get_device_properties(const struct caller *caller, const char *device,
                                          properties_visitor *add_properties, struct reply *reply);

struct device_info {
    struct properties_info properties;
    struct device_stats stats;
    struct holders_info holders;
    /* Those who use the device through CUDA themselves. */
    struct lease_info measured_leases[MAX_HOLDERS];
    const struct other_process *processes;
    size_t measured_lease_count, process_count;
};

typedef void device_visitor(struct reply *reply, const struct device_info *device);

/* Each list of users has at most `holder_count` items. It never fails. */
gpupool_error *node_list_devices(const struct caller *caller, size_t holder_count,
                                 device_visitor *add_device, struct reply *reply);

void node_trim_pool(const struct caller *caller, const char *device,
                    void (*add_released)(struct reply *reply, uint64_t released_bytes));

gpupool_error *node_reset_peak_stats(const struct caller *caller, const char *device);
