/* Restores reservations and leases. Each lease gets a fresh TTL. */
#pragma once

#include "server/core/restore/state.h"

gpupool_error *restore_leases(struct restore *restore);
