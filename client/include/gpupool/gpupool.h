/* libgpupool: leased GPU memory on any number of servers. This header brings in the whole API.
 *
 * Errors:  A call that can fail returns NULL, or an error that the caller frees. Outputs change
 *          only on success. The library never prints, exits or aborts.
 * Threads: Every call is safe from any thread, but a handle must not be used during or after the
 *          call that destroys it. In a forked child every call fails at once with GPUPOOL_FORKED.
 * Time:    Every call has a deadline. For a copy it measures lack of progress.
 * Structs: Set struct_size to the struct's size and leave the rest zero for the defaults. The
 *          library touches only that many bytes, so structs can grow at the end. */
#ifndef GPUPOOL_GPUPOOL_H
#define GPUPOOL_GPUPOOL_H

#include "cache.h"
#include "client.h"
#include "devices.h"
#include "leases.h"
#include "lists.h"
#include "memory.h"
#include "placement.h"
#include "sharing.h"
#include "transfers.h"

#endif
