/* A GPU's dedicated memory: exportable handles on the device heap, and memfds on the pinned one.
 * Pinning is per process, so a process that maps a memfd registers it with the driver itself. */
#pragma once

#include "server/backend/cuda/gpu.h"

/* As the operations of backend.h with the same endings. */
gpupool_error *gpu_create_dedicated(struct backend *self, struct backend_dedicated *dedicated);
gpupool_error *gpu_import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                    int descriptor, uint64_t used_bytes);
gpupool_error *gpu_export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                    int *out);
gpupool_error *gpu_release_dedicated(struct backend *self, struct backend_dedicated dedicated);
