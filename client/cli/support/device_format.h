/* Devices and their statistics, as the commands show them. */
#pragma once

#include <gpupool/gpupool.h>
#include <jansson.h>
#include <stdbool.h>

#include "common/counters.h"

static inline const char *name_of_heap(gpupool_heap heap)
{
    return heap_name(heap - GPUPOOL_HEAP_DEVICE);
}

/* "grpc", "direct" or "shared_memory". */
const char *name_of_transport(gpupool_transport transport);

/* All that `gpupool devices --json` says of one. */
json_t *device_json(const gpupool_server_info *server, const gpupool_device_info *device);

/* Adds the fields of it that `gpupool stats --json` has too. */
void set_stats(json_t *item, const gpupool_device_info *device);

/* False for a server without tenants, where all callers count as the tenant "default". */
bool has_tenants(const gpupool_device_info *device);

/* The size of the device heap, or 0 if the server lists no heap. */
uint64_t device_heap_bytes(const gpupool_device_info *device);

void warn_if_unavailable(const gpupool_device_properties *properties);
