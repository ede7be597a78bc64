/* Proves that a GPU's memory can outlive the daemon. */
#pragma once

#include "server/backend/backend.h"

/* As the operation of backend.h with the same ending. */
gpupool_error *gpu_make_keepable(struct backend *self);
