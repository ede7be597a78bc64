/* Now and then frees what belongs to claims and namespaces that the cluster no longer has. Only the
 * API server's own word frees anything. */
#pragma once

#include "client/dra/node.h"

gpupool_error *sweep_start(struct node *node);
