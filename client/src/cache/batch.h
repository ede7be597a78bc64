/* Runs the batches of the cache. The thread that has a batch does one strand itself, and helpers do
 * any others. Call all of this without the lock. */
#pragma once

#include "client/src/cache/request.h"

/* It starts no thread, and makes no call. */
gpupool_error *cache_create(gpupool_client *client);
/* For a client that is closing, which cancels its batches. It waits for them. */
void cache_destroy(gpupool_client *client);

/* On the calling thread. */
gpupool_error *batch_run(gpupool_client *client, const struct request *request);
/* On one of the client's. Of the request, only the items have to last. */
gpupool_error *batch_start(gpupool_client *client, const struct request *request,
                           gpupool_transfer **out);
