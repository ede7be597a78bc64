/* Watches the daemon: has the claims audited, and works out what the node can offer. */
#pragma once

#include "client/dra/node.h"
#include "client/dra/slices.h"

gpupool_error *survey_start(struct node *node, struct slices *slices);
