/* A device's own thread. It runs jobs one at a time, reclaims freed memory between them, and four
 * times a second samples the driver and trims the cache. */
#pragma once

#include "server/device/state.h"

gpupool_error *device_thread_start(struct device *device);

/* Runs the jobs that are left, ends every lease, gives all memory back and joins the thread. */
void device_thread_stop(struct device *device);

/* It takes the lock. The queue needs no limit: each job belongs to a call or a connection, and
 * those are limited. */
void device_submit(struct device *device, struct job *job);
