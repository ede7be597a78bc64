/* Maps physical GPU memory, given by its handle, at addresses of its own. A context must be
 * current. */
#pragma once

#include "common/base.h"
#include "common/cuda/driver.h"

struct cuda_mapping {
    CUdeviceptr address;
    uint64_t size;
    int ordinal;
};

/* Leaves the descriptor open. */
gpupool_error *cuda_import(int descriptor, CUmemGenericAllocationHandle *out);
/* The caller fills in the size, which is the handle's, and the ordinal. Whatever the result, it may
 * then release the handle. */
gpupool_error *cuda_map(struct cuda_mapping *mapping, CUmemGenericAllocationHandle handle,
                        bool is_writable);
/* Sets one GPU's access: that of its own, which cuda_map has done, or of a peer. */
gpupool_error *cuda_grant(const struct cuda_mapping *mapping, int ordinal, bool is_writable);
/* No work on it may be queued. */
gpupool_error *cuda_unmap(const struct cuda_mapping *mapping);
