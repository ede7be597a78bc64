/* A copy from one server to another, whose bytes pass through this process. */
#pragma once

#include "client/src/base/remote_range.h"

/* Without the lock. The ranges have one size, and no host memory. */
gpupool_error *copy_between_servers(struct remote_range target, struct remote_range source);
