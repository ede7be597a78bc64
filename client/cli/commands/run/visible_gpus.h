/* The GPUs of this host that CUDA_VISIBLE_DEVICES leaves to the caller. Slurm, Ray and an outer
 * gpupool run assign GPUs by that variable, so a run must not widen it. */
#pragma once

#include <gpupool/gpupool.h>
#include <stdbool.h>

enum { VISIBLE_TEXT_BYTES = 8192 };

struct visible_gpus {
    const char *setting;            /* The variable's value. If it is NULL, every GPU is visible. */
    char uuids[VISIBLE_TEXT_BYTES]; /* UUIDs, or their beginnings. A comma follows each. */
    char failure[512];              /* Why the driver could not tell, if it could not. */
};

/* Call it before any thread is started. */
void visible_gpus_find(struct visible_gpus *out);

/* Whether the device is a GPU of this host. */
bool is_local_gpu(const gpupool_device_properties *device);

/* Whether it is a GPU of this host that the caller may not use. */
bool is_hidden_gpu(const struct visible_gpus *visible, const gpupool_device_properties *device);
