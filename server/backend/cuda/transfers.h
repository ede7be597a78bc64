/* Moving a GPU's bytes. The CPU moves those in host memory, and a stream the rest. */
#pragma once

#include "server/backend/cuda/gpu.h"

/* As the operations of backend.h with the same endings. */
gpupool_error *gpu_write(struct backend *self, const struct backend_interval *targets, size_t count,
                         struct iov_reader *source);
gpupool_error *gpu_read(struct backend *self, void *target, const struct backend_interval *sources,
                        size_t count);
gpupool_error *gpu_fill(struct backend *self, const struct backend_interval *targets, size_t count,
                        uint8_t value);
gpupool_error *gpu_copy(struct backend *self, struct backend_interval target,
                        struct backend_interval source);
