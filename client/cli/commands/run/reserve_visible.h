/* Reserves memory for a caller that may not use every GPU of its host. */
#pragma once

#include <stdint.h>

#include "client/cli/commands/run/visible_gpus.h"
#include "common/error.h"

/* As gpupool_reserve, but it passes over the hidden GPUs. `options` must give a count. */
gpupool_error *reserve_visible(const struct visible_gpus *visible, gpupool_client *client,
                               uint64_t size_bytes, const gpupool_fit_options *options,
                               const gpupool_lease_options *lease_options, gpupool_lease **out);
