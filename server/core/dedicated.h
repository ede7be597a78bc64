/* The ledger's record of dedicated memory, from before the backend makes it until after the backend
 * has released it. */
#pragma once

#include "server/core/model.h"

/* Gives one that the backend has yet to make. */
gpupool_error *dedicated_new(struct ledger *ledger, struct tenant *tenant,
                             const struct allocation_spec *spec, struct reservation *reservation,
                             struct dedicated **out);
/* The backend has made it. */
void dedicated_admit(struct ledger *ledger, struct dedicated *dedicated);
/* Queues it for the backend to release. */
void dedicated_drop(struct ledger *ledger, struct dedicated *dedicated);
/* The backend has released the oldest that was dropped. */
void dedicated_finish_release(struct ledger *ledger);
/* For one that the backend does not have. */
void dedicated_free(struct ledger *ledger, struct dedicated *dedicated);
