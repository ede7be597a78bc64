/* What a GPU is. */
#pragma once

#include "server/backend/cuda/gpu.h"

/* Fills in as much as it can. It fails too if the GPU cannot run a pool. */
gpupool_error *cuda_read_properties(CUdevice device, struct properties *out);
