/* The limits of `ulimit -a`. One that would kill the daemon later stops it at the start. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* Before any thread starts: takes all that the hard limits allow. */
void ulimits_raise(void);

gpupool_error *ulimits_check(void);

/* Just before gRPC starts its threads, since it takes no refusal well. */
gpupool_error *ulimits_try_threads(void);

size_t ulimits_descriptors(void);
/* It takes for granted that at most so many low numbers have been closed. */
size_t ulimits_descriptors_in_use(size_t closed_count);
