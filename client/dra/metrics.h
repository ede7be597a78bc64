/* Serves /metrics, /healthz and /readyz. */
#pragma once

#include "common/address.h"

gpupool_error *metrics_start(const struct address *address);
