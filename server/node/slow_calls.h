/* Calls that hold a device's lock for long: lists, and large batches. On a transport's threads a
 * flood of them would stand in front of every other call. So they wait for a thread that each
 * device has for them, which takes tenants in turn and never calls the driver. */
#pragma once

#include "server/node/node.h"

/* It ends the call, now or later. The arguments last only until it returns. */
typedef void slow_call_server(const struct caller *caller, const void *arguments);

/* Has that thread call `serve` with a copy of the arguments, or else ends the call. */
void slow_call_submit(const struct caller *caller, struct device *device, slow_call_server *serve,
                      const void *arguments, size_t argument_bytes);

/* The same for a large batch. A small one is served at once. */
void slow_call_submit_if_large(const struct caller *caller, struct device *device,
                               size_t item_count, slow_call_server *serve, const void *arguments,
                               size_t argument_bytes);
