/* Finding devices with room, and reserving it. */
#ifndef GPUPOOL_PLACEMENT_H
#define GPUPOOL_PLACEMENT_H

#include "lists.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_fit_options {
    size_t struct_size;
    int32_t compute_capability_major; /* The least that will do. */
    int32_t compute_capability_minor;
    uint32_t needs_bf16;
    uint32_t needs_fp8;
    const char *name;   /* Part of the device's name, in any letter case. */
    const char *device; /* Only this one, as for gpupool_device_find. */
    const char *tenant; /* For an admin: whose quota counts, and whose the leases are. */
    size_t count;       /* How many devices, each with the whole size: all or none. Default: 1. */
    uint32_t same_host; /* Not 0: all on one server. */
    uint32_t local;     /* Not 0: only servers on this host. */
} gpupool_fit_options;

typedef struct gpupool_fit_info {
    size_t struct_size;
    const gpupool_server_info *server;
    const gpupool_device_info *device; /* NULL for a server that has an error. */
    uint64_t room_bytes;               /* What the caller could reserve; for an observer, anyone. */
} gpupool_fit_info;

/* Asks all servers at once. It visits the devices on which `size_bytes` could be reserved, the
 * tightest first, and then the servers that gave no answer. It visits no device that could not be
 * one of `count`. */
GPUPOOL_FALLIBLE gpupool_list_fits(gpupool_client *client, uint64_t size_bytes,
                                   const gpupool_fit_options *options,
                                   int (*visit)(const gpupool_fit_info *, void *), void *context);

/* Reserves `size_bytes` on each of the `count` tightest devices, and puts that many leases in
 * `out`. Where it loses a race it takes the next device. If they fit nowhere it holds nothing, and
 * fails with GPUPOOL_OUT_OF_MEMORY or GPUPOOL_QUOTA_EXCEEDED; if too few devices meet the
 * conditions or would hold it however empty, with GPUPOOL_NOT_FOUND. */
GPUPOOL_FALLIBLE gpupool_reserve(gpupool_client *client, uint64_t size_bytes,
                                 const gpupool_fit_options *options,
                                 const gpupool_lease_options *lease_options, gpupool_lease **out);

#ifdef __cplusplus
}
#endif

#endif
