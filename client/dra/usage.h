/* Tells the daemon what each claim's processes have taken through CUDA itself. */
#pragma once

#include "client/dra/node.h"

gpupool_error *usage_start(struct node *node);
