/* Makes the daemon's leases and the containers' files agree with the claims. */
#pragma once

#include "client/dra/node.h"

/* With the lock held, and the devices just read. A claim that cannot be restored is no error. */
gpupool_error *audit_claims(struct node *node);
