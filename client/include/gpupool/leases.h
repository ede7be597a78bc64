/* Leases, which own memory. */
#ifndef GPUPOOL_LEASES_H
#define GPUPOOL_LEASES_H

#include "client.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_lease gpupool_lease;

typedef struct gpupool_label {
    const char *key;
    const char *value;
} gpupool_label;

typedef struct gpupool_lease_options {
    size_t struct_size;
    uint64_t ttl_ms; /* From 1 s to 24 h. Default: GPUPOOL_TTL, else 15 s. */
    /* These override GPUPOOL_LABELS, which overrides the library's own host, pid and program. */
    const gpupool_label *labels;
    size_t label_count;
    uint64_t reserve_bytes; /* Kept free for this lease and its children. */
    uint64_t external;    /* Not 0: the reservation is for a program that allocates through CUDA. */
    uint64_t limit_bytes; /* The most that it and its children may hold. */
    /* A child draws on its parent's reservation and ends with it. Default, for a lease with no
     * reservation: the parent that GPUPOOL_LEASES gives for this device, if any. */
    uint64_t parent_lease_id;
    /* For an admin: whose lease it is. A name with a slash in it creates a dynamic tenant. */
    const char *tenant;
    /* With a key, the lease outlasts its client and its process, until its TTL runs out. If the
     * tenant has one with this key on the device, that one is adopted. That fails with
     * GPUPOOL_WRONG_STATE if its terms differ in more than the labels and the TTL, or if this
     * client has a handle of it already. */
    const char *key;
    /* For an admin. Whoever shows this token is the lease's guest, and can use its reservation and
     * no other memory. It needs reserve_bytes, which is then also the limit. */
    const char *token;
} gpupool_lease_options;

/* Takes a lease on a device. The library renews it in the background until it is released. If the
 * process dies, the server frees the lease's memory when the TTL runs out. */
GPUPOOL_FALLIBLE gpupool_lease_acquire(gpupool_client *client, size_t device,
                                       const gpupool_lease_options *options, gpupool_lease **out);

/* Lets go of all that the lease holds. The handle and its pointers are destroyed whatever the
 * result: an error means that the server has not been told yet. Takes NULL. */
GPUPOOL_FALLIBLE gpupool_lease_release(gpupool_lease *lease);

/* Lets go of all that the lease holds, but destroys nothing: the lease is then lost, and is still
 * to be released. So a process can let go as it exits, while its other threads use mapped memory.
 * An error means that the server has not been told yet. */
GPUPOOL_FALLIBLE gpupool_lease_end(gpupool_lease *lease);

/* Destroys the handle of a lease that has a key, and its pointers, but leaves the lease and its
 * memory on the server, where nobody renews it until it is adopted. One without a key is
 * GPUPOOL_WRONG_STATE, and its handle stays. */
GPUPOOL_FALLIBLE gpupool_lease_detach(gpupool_lease *lease);

/* The lease's id on its server, as `gpupool leases` prints it. */
GPUPOOL_API uint64_t gpupool_lease_id(const gpupool_lease *lease);

/* NULL if it has none. It lasts as long as the handle. */
GPUPOOL_API const char *gpupool_lease_key(const gpupool_lease *lease);

/* The ordinal of its device. */
GPUPOOL_API size_t gpupool_lease_device(const gpupool_lease *lease);

/* The instance_id of the daemon that granted it, as in gpupool_server_info. */
GPUPOOL_API uint64_t gpupool_lease_instance_id(const gpupool_lease *lease);

/* 1 if its daemon last said that it has a vault, and so keeps leases over a restart. */
GPUPOOL_API int gpupool_lease_has_vault(const gpupool_lease *lease);

/* GPUPOOL_LEASE_LOST, with the cause, once the server has said that the lease ended. It makes no
 * call. A lost lease's pointers stay reserved, and fail likewise, until they are freed. */
GPUPOOL_FALLIBLE gpupool_lease_check(gpupool_lease *lease);

/* For an external reservation: tells the server what its program has taken through CUDA, as NVML
 * counts it. That stands for 10 s, so report about once a second. `out_overrun_bytes`, which may be
 * NULL, gets how far the lease is beyond its reservation. It waits for 2 s at most. */
GPUPOOL_FALLIBLE gpupool_lease_report_usage(gpupool_lease *lease, uint64_t measured_bytes,
                                            uint64_t *out_overrun_bytes);

#ifdef __cplusplus
}
#endif

#endif
