#pragma once

#include "common/cuda/driver.h"
#include "server/backend/backend.h"

/* Fills in as much as it can. It fails too if the GPU cannot run a pool. */
gpupool_error *cuda_read_properties(CUdevice device, struct properties *out);
