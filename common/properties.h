/* Each property of a device, once, by how it is stored. `kind` and `index` are not listed. */
#pragma once

/* X(name, bytes) */
#define TEXT_PROPERTIES(X) \
    X(uuid, 64) \
    X(name, 256) \
    X(driver_version, 96) \
    X(backend_runtime_version, 32) \
    X(unavailable_reason, 512)

/* X(name, type) */
#define NUMBER_PROPERTIES(X) \
    X(sm_count, int32_t) \
    X(compute_capability_major, int32_t) \
    X(compute_capability_minor, int32_t) \
    X(warp_size, int32_t) \
    X(max_threads_per_block, int32_t) \
    X(shared_memory_per_block_bytes, uint64_t) \
    X(total_memory_bytes, uint64_t)

/* X(name) */
#define FLAG_PROPERTIES(X) \
    X(has_tensor_cores) \
    X(supports_fp16) \
    X(supports_bf16) \
    X(supports_fp8_e4m3) \
    X(prefix_continuation_bit_exact)
