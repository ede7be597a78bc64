/* The other processes on a GPU. */
#pragma once

#include "server/backend/cuda/gpu.h"

/* Brings gpu->other_processes up to date, if they are a few seconds old. */
void gpu_find_other_processes(struct gpu *gpu);
