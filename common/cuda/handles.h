/* A physical handle at addresses of its own. A context must be current. */
#pragma once

#include "common/base.h"
#include "common/cuda/driver.h"

struct cuda_mapping {
    CUdeviceptr address;
    uint64_t size;
    int ordinal;
};

/* Leaves the descriptor open. It fails if the memory is not on that GPU. */
gpupool_error *cuda_import(int descriptor, int ordinal, CUmemGenericAllocationHandle *out);
/* The caller fills in the size, which is the handle's, and the ordinal. Whatever the result, it may
 * then release the handle. */
gpupool_error *cuda_map(struct cuda_mapping *mapping, CUmemGenericAllocationHandle handle,
                        bool is_writable);
gpupool_error *cuda_protect(const struct cuda_mapping *mapping, bool is_writable);
/* No work on it may be queued. */
gpupool_error *cuda_unmap(const struct cuda_mapping *mapping);
