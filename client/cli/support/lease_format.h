/* Leases, their labels and their mappings, as the commands show them. */
#pragma once

#include <gpupool/gpupool.h>
#include <jansson.h>
#include <stdint.h>

#include "client/cli/support/table.h"

/* All that `gpupool leases --json` says of one. */
json_t *lease_json(const gpupool_device_properties *device, const gpupool_lease_info *lease);

/* What the lease's job uses, from malloc: a size, or "LOW..HIGH" where the use is uncertain. It is
 * empty if the use is not measured. */
NEVER_NULL char *lease_use_text(const gpupool_lease_info *lease);

json_t *labels_json(const gpupool_label *labels, size_t count);

/* "key=value,...", from malloc. */
NEVER_NULL char *labels_text(const gpupool_label *labels, size_t count);

/* The same as the next cell of a table. */
void labels_cell(struct table *table, const gpupool_label *labels, size_t count);

json_t *mappings_json(const gpupool_mapping_info *const *mappings, size_t count);

NEVER_NULL gpupool_error *no_such_lease(uint64_t id);
