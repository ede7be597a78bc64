/* A client's credentials, from its options and the environment. */
#pragma once

#include <gpupool/gpupool.h>

#include "common/rpc/credentials.h"

/* The options' credentials, and the environment's where they have none. */
gpupool_error *identity_read(const gpupool_options *options, struct credentials **out);
