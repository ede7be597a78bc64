/* Names, as the commands show them. */
#pragma once

#include <gpupool/gpupool.h>
#include <jansson.h>

/* All that `gpupool names --json` says of one. */
json_t *name_json(const gpupool_device_properties *device, const gpupool_name_info *name);
