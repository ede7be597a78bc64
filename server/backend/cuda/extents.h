/* The addresses of a GPU's pools, and the extents beneath them. */
#pragma once

#include "server/backend/cuda/gpu.h"

/* As the operations of backend.h with the same endings. */
gpupool_error *gpu_reserve_addresses(struct backend *self, enum heap_kind heap, uint64_t size,
                                     uint64_t *out_base);
gpupool_error *gpu_free_addresses(struct backend *self, uint64_t base, uint64_t size);
gpupool_error *gpu_create(struct backend *self, enum heap_kind heap, uint64_t size,
                          uint64_t *out_handle);
gpupool_error *gpu_release(struct backend *self, enum heap_kind heap, uint64_t size,
                           uint64_t handle);
gpupool_error *gpu_unmap(struct backend *self, struct backend_interval where);
gpupool_error *gpu_map(struct backend *self, struct backend_interval where, uint64_t handle);
gpupool_error *gpu_create_keepable(struct backend *self, enum heap_kind heap, uint64_t size,
                                   uint64_t *out_handle, int *out_descriptor);
gpupool_error *gpu_import_extent(struct backend *self, enum heap_kind heap, uint64_t size,
                                 int descriptor, uint64_t *out_handle);
