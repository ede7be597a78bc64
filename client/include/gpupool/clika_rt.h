/* The clika_rt function table over gpupool, so that remote devices look local.
 *
 * This header is source-compatible with code that uses clika_rt's published memory_stats and
 * device_properties_* slots. It is not binary-compatible with that runtime, and cannot be included
 * beside its header.
 *
 * There is nothing to connect and no lease to hold: servers come from GPUPOOL_SERVERS, and leases
 * are taken, renewed and, at exit, released behind the table. After a lost lease, old pointers fail
 * and new allocations work. The rules of <gpupool/gpupool.h> for errors, threads, time and
 * pointers apply here too. */
#ifndef GPUPOOL_CLIKA_RT_H
#define GPUPOOL_CLIKA_RT_H

#include <gpupool/gpupool.h>

#ifdef __cplusplus
extern "C" {
#endif

#define CLIKA_RT_API_VERSION 1

/* Every gpupool_status can occur, with the same value. */
typedef int32_t clika_rt_status;
enum {
    CLIKA_RT_OK = GPUPOOL_OK,
    CLIKA_RT_UNKNOWN = GPUPOOL_UNKNOWN,
    CLIKA_RT_INVALID_ARGUMENT = GPUPOOL_INVALID_ARGUMENT,
    CLIKA_RT_OUT_OF_RANGE = GPUPOOL_OUT_OF_RANGE,
    CLIKA_RT_NOT_FOUND = GPUPOOL_NOT_FOUND,
    CLIKA_RT_LEASE_LOST = GPUPOOL_LEASE_LOST,
    CLIKA_RT_OUT_OF_MEMORY = GPUPOOL_OUT_OF_MEMORY,
    CLIKA_RT_LIMIT_EXCEEDED = GPUPOOL_LIMIT_EXCEEDED,
    CLIKA_RT_DEVICE_FAILED = GPUPOOL_DEVICE_FAILED,
    CLIKA_RT_SHUTTING_DOWN = GPUPOOL_SHUTTING_DOWN,
    CLIKA_RT_UNSUPPORTED = GPUPOOL_UNSUPPORTED,
    CLIKA_RT_INTERNAL = GPUPOOL_INTERNAL,
    CLIKA_RT_OUT_OF_HOST_MEMORY = GPUPOOL_OUT_OF_HOST_MEMORY,
    CLIKA_RT_UNAVAILABLE = GPUPOOL_UNAVAILABLE,
    CLIKA_RT_DEADLINE_EXCEEDED = GPUPOOL_DEADLINE_EXCEEDED,
    CLIKA_RT_PROTOCOL_ERROR = GPUPOOL_PROTOCOL_ERROR,
    CLIKA_RT_CANCELLED = GPUPOOL_CANCELLED,
    CLIKA_RT_FORKED = GPUPOOL_FORKED,
    CLIKA_RT_INVALID_POINTER = GPUPOOL_INVALID_POINTER,
    CLIKA_RT_BUFFER_TOO_SMALL = GPUPOOL_BUFFER_TOO_SMALL,
    CLIKA_RT_NO_SUCH_HEAP = GPUPOOL_NO_SUCH_HEAP,
    CLIKA_RT_QUOTA_EXCEEDED = GPUPOOL_QUOTA_EXCEEDED,
    CLIKA_RT_SEALED = GPUPOOL_SEALED,
    CLIKA_RT_NOT_MAPPABLE = GPUPOOL_NOT_MAPPABLE,
    CLIKA_RT_WRONG_STATE = GPUPOOL_WRONG_STATE,
    CLIKA_RT_UNAUTHENTICATED = GPUPOOL_UNAUTHENTICATED,
    CLIKA_RT_PERMISSION_DENIED = GPUPOOL_PERMISSION_DENIED,
    CLIKA_RT_TLS_FAILED = GPUPOOL_TLS_FAILED,
};

typedef int32_t clika_rt_device_kind;
enum {
    CLIKA_RT_DEVICE_KIND_UNKNOWN = GPUPOOL_DEVICE_UNKNOWN,
    CLIKA_RT_DEVICE_KIND_CPU = GPUPOOL_DEVICE_CPU,
    CLIKA_RT_DEVICE_KIND_CUDA = GPUPOOL_DEVICE_CUDA,
};

/* Opaque: get one from device_at. */
typedef uint64_t clika_rt_device;
typedef struct clika_rt_error clika_rt_error;
typedef struct clika_rt_device_properties clika_rt_device_properties;

/* The fields of gpupool_memory_stats with the same names. This struct never grows. */
typedef struct clika_rt_memory_stats {
    uint64_t device_free_bytes;
    uint64_t device_total_bytes;
    uint64_t active_bytes;
    uint64_t requested_bytes;
    uint64_t reserved_bytes;
    uint64_t cached_bytes;
    uint64_t peak_active_bytes;
    uint64_t peak_reserved_bytes;
    uint64_t num_allocs;
    uint64_t num_frees;
    uint64_t num_oom;
    uint64_t wrapped_bytes;
    uint64_t wrapped_allocs;
} clika_rt_memory_stats;

/* Slots are only ever appended.
 *
 * A slot that gives a string takes the buffer's size in *len and leaves there the size needed, NUL
 * included. A NULL buf asks for the size, and succeeds. A short buffer gets
 * CLIKA_RT_BUFFER_TOO_SMALL, and as much of the string as fits. */
typedef struct clika_rt_api {
    /* clang-format off */
    clika_rt_status (*error_status)(const clika_rt_error *error);
    const char *(*error_message)(const clika_rt_error *error);
    void (*error_free)(clika_rt_error *error);
    clika_rt_error *(*device_count)(size_t *out);
    clika_rt_error *(*device_at)(size_t ordinal, clika_rt_device *out);
    clika_rt_error *(*get_device_properties)(clika_rt_device device, clika_rt_device_properties **out);
    clika_rt_error *(*allocate)(clika_rt_device device, size_t size, void **out);
    clika_rt_error *(*deallocate)(void *pointer);
    clika_rt_error *(*copy_to_device)(void *target, const void *source, size_t size);
    clika_rt_error *(*copy_to_host)(void *target, const void *source, size_t size);

    void (*device_properties_free)(clika_rt_device_properties *p);
    clika_rt_status (*device_properties_name)(const clika_rt_device_properties *p, char *buf, size_t *len);
    clika_rt_device_kind (*device_properties_kind)(const clika_rt_device_properties *p);
    clika_rt_status (*device_properties_driver_version)(const clika_rt_device_properties *p, char *buf, size_t *len);
    clika_rt_status (*device_properties_backend_runtime_version)(const clika_rt_device_properties *p, char *buf, size_t *len);
    int32_t (*device_properties_sm_count)(const clika_rt_device_properties *p);
    int32_t (*device_properties_compute_capability_major)(const clika_rt_device_properties *p);
    int32_t (*device_properties_compute_capability_minor)(const clika_rt_device_properties *p);
    int32_t (*device_properties_warp_size)(const clika_rt_device_properties *p);
    int32_t (*device_properties_max_threads_per_block)(const clika_rt_device_properties *p);
    uint64_t (*device_properties_shared_memory_per_block_bytes)(const clika_rt_device_properties *p);
    uint64_t (*device_properties_total_memory_bytes)(const clika_rt_device_properties *p);
    uint8_t (*device_properties_has_tensor_cores)(const clika_rt_device_properties *p);
    uint8_t (*device_properties_supports_fp16)(const clika_rt_device_properties *p);
    uint8_t (*device_properties_supports_bf16)(const clika_rt_device_properties *p);
    uint8_t (*device_properties_supports_fp8_e4m3)(const clika_rt_device_properties *p);
    uint8_t (*device_properties_prefix_continuation_bit_exact)(const clika_rt_device_properties *p);
    clika_rt_status (*device_properties_unavailable_reason)(const clika_rt_device_properties *p, char *buf, size_t *len);

    clika_rt_error *(*memory_stats)(clika_rt_device device, clika_rt_memory_stats *out);

    clika_rt_status (*device_properties_uuid)(const clika_rt_device_properties *p, char *buf, size_t *len);
    clika_rt_status (*device_properties_server)(const clika_rt_device_properties *p, char *buf, size_t *len);
    /* Between any two devices, on one server or two. The ranges must not overlap. */
    clika_rt_error *(*copy_device_to_device)(void *target, const void *source, size_t size);
    clika_rt_error *(*fill)(void *target, uint8_t value, size_t size);

    /* The rest are the functions of <gpupool/gpupool.h> with the same name, or the one shown. */
    clika_rt_error *(*empty_cache)(clika_rt_device device); /* gpupool_trim */
    clika_rt_error *(*reset_peak_stats)(clika_rt_device device);
    clika_rt_error *(*allocate_tracked)(clika_rt_device device, const char *label, const char *type, size_t scalar_size, size_t scalar_count, void **out); /* gpupool_alloc_array */
    clika_rt_error *(*increment)(const void *pointer);
    clika_rt_error *(*decrement)(const void *pointer);
    size_t (*count)(const void *pointer);
    clika_rt_status (*query_label)(const void *pointer, char *buf, size_t *len);
    clika_rt_error *(*print_memory_view)(FILE *stream);
    clika_rt_error *(*allocate_with)(clika_rt_device device, size_t size, const gpupool_alloc_options *options, void **out); /* gpupool_alloc */
    clika_rt_error *(*watch_open)(clika_rt_device device, uint64_t min_interval_ms, gpupool_watch **out);
    clika_rt_error *(*watch_next)(gpupool_watch *watch, uint64_t timeout_ms, clika_rt_memory_stats *out);
    void (*watch_close)(gpupool_watch *watch);
    clika_rt_error *(*wrap)(clika_rt_device device, int descriptor, size_t size, const gpupool_alloc_options *options, void **out);
    clika_rt_error *(*hold)(clika_rt_device device, uint64_t allocation_id, const gpupool_hold_options *options, void **out);
    clika_rt_error *(*get_pointer_info)(const void *pointer, gpupool_pointer_info *out);
    clika_rt_error *(*copy_to_device_async)(const gpupool_piece *pieces, size_t count, gpupool_transfer **out); /* gpupool_write_async */
    clika_rt_error *(*copy_to_host_async)(const gpupool_piece *pieces, size_t count, gpupool_transfer **out); /* gpupool_read_async */
    int (*transfer_wait)(gpupool_transfer *transfer, uint64_t timeout_ms);
    clika_rt_error *(*transfer_descriptor)(gpupool_transfer *transfer, int *out);
    void (*transfer_cancel)(gpupool_transfer *transfer);
    clika_rt_error *(*transfer_finish)(gpupool_transfer *transfer);
    /* clang-format on */
} clika_rt_api;

/* Pass CLIKA_RT_API_VERSION. The result is NULL if the library is older than that. */
GPUPOOL_API const clika_rt_api *gpupool_clika_rt_api(uint32_t version);

#ifdef __cplusplus
}
#endif

#endif
