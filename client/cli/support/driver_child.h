/* Asks the CUDA driver a question in a child process. So the driver is not loaded into this
 * process, and cannot hang it or crash it. */
#pragma once

#include <stddef.h>

#include "common/error.h"

/* `ask` runs in the child, and fills in its copy of `answer`, which is then copied back. Call it
 * only while the program has one thread. */
gpupool_error *ask_driver_in_child(void (*ask)(void *answer), void *answer, size_t size);
