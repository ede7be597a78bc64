/* --simulate: puts the simulated driver in the place of NVIDIA's, for this process. */
#pragma once

#include "server/config/options.h"

/* It sets variables, so it must come before any thread starts. */
gpupool_error *simulation_prepare(const struct options *options);

/* After the listeners have made their folders. It logs what clients need to use the same driver. */
gpupool_error *simulation_start(const struct options *options);
