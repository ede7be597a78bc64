/* The GPUs that can be simulated, and lists of them such as "h100,t4:4GiB". */
#pragma once

#include "common/base.h"
#include "common/error.h"

enum { GPU_LIST_BYTES = 512 };
enum { MAX_GPUS = 16 };

struct gpu_model {
    const char *key, *name;
    int major, minor, sm_count;
    bool is_mig;
    uint64_t total_bytes, driver_reserved_bytes, bar1_bytes, context_bytes;
};

gpupool_error *gpu_models_parse(const char *list, struct gpu_model out[MAX_GPUS], int *out_count);

/* The same for a list that a user gave, which must have GPUs that a daemon can serve. */
gpupool_error *gpu_models_check(const char *list);
