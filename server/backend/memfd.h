/* Slabs of host memory, for both backends. The handle is the descriptor. */
#pragma once

#include "server/backend/backend.h"

/* The handle of one that is only mapped. */
#define IMPORTED_MEMFD UINT64_MAX

/* As the operations of backend.h with the same endings. */
gpupool_error *memfd_create_slab(struct backend *self, struct backend_slab *slab);
gpupool_error *memfd_import_slab(struct backend *self, struct backend_slab *slab, int descriptor,
                                 uint64_t used_bytes);
gpupool_error *memfd_export_slab(struct backend *self, struct backend_slab slab, int *out);
gpupool_error *memfd_release_slab(struct backend *self, struct backend_slab slab);
