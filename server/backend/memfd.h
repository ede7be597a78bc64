/* Memory in the host's RAM that a descriptor keeps, for both backends. Of dedicated memory, the
 * handle is that descriptor. */
#pragma once

#include "server/backend/backend.h"

/* The handle of one that is only mapped. */
#define IMPORTED_MEMFD UINT64_MAX

/* One whose size cannot change. */
gpupool_error *memfd_create_sealed(uint64_t size, int *out);
gpupool_error *memfd_map(int descriptor, uint64_t size, uint64_t *out_address);

/* As the operations of backend.h with the same endings. */
gpupool_error *memfd_create_dedicated(struct backend *self, struct backend_dedicated *dedicated);
gpupool_error *memfd_import_dedicated(struct backend *self, struct backend_dedicated *dedicated,
                                      int descriptor, uint64_t used_bytes);
gpupool_error *memfd_export_dedicated(struct backend *self, struct backend_dedicated dedicated,
                                      int *out);
gpupool_error *memfd_release_dedicated(struct backend *self, struct backend_dedicated dedicated);
