/* Dedicated memory in the host's RAM, for both backends. The handle is the descriptor. */
#pragma once

#include "server/backend/backend.h"

/* The handle of one that is only mapped. */
#define IMPORTED_MEMFD UINT64_MAX

/* As the operations of backend.h with the same endings. */
gpupool_error *memfd_create_dedicated(struct backend *self, struct backend_dedicated *dedicated);
gpupool_error *memfd_import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                      int descriptor, uint64_t used_bytes);
gpupool_error *memfd_export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                      int *out);
gpupool_error *memfd_release_dedicated(struct backend *self, struct backend_dedicated dedicated);
