/* The GPUs as this process sees them, by their CUDA ordinals. */
#pragma once

#include "common/base.h"
#include "common/cuda/driver.h"

enum { MAX_GPUS = 64 };

/* A bit for each ordinal. */
typedef uint64_t gpu_set;

#define ALL_GPUS UINT64_MAX

static inline gpu_set gpu_bit(int ordinal)
{
    INVARIANT(ordinal >= 0 && ordinal < MAX_GPUS);
    return UINT64_C(1) << ordinal;
}

/* By its UUID, since this process may number the GPUs otherwise than the server. It loads the
 * driver, which the rest need. */
gpupool_error *gpu_find(const char *uuid, int *out);

/* Its primary context. The last release destroys that, and to make it again takes a second. */
gpupool_error *gpu_retain(int ordinal, CUcontext *out);
void gpu_release(int ordinal);

/* Whether host memory can be registered so that the GPU only reads it. */
gpupool_error *gpu_pins_read_only(int ordinal, bool *out);

/* Those that can reach its memory. */
gpu_set gpu_peers(int ordinal);

/* Waits for this process's work on those of them where it has a context. That spoils a graph
 * capture there, and then it fails with WRONG_STATE. */
gpupool_error *gpus_wait(gpu_set gpus);
