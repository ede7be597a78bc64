/* Asynchronous copies. A transfer has a job for each server that it touches, and each server's
 * transfer thread runs its jobs in turn. */
#pragma once

#include "client/src/base/remote_range.h"
#include "client/src/base/transfer.h"

/* ---- Without the client's lock ---- */

/* It uses the list of ranges as scratch space, and does not keep it. */
gpupool_error *transfer_start(gpupool_client *client, enum direction direction,
                              struct remote_range *ranges, size_t count, gpupool_transfer **out);

/* ---- With it ---- */

void transfers_cancel_all(struct server *server);
