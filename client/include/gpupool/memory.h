/* Allocating, copying and tracking memory.
 *
 * A device pointer is unique in this process and supports arithmetic, so any address inside an
 * allocation can start a copy. Touching it faults, as with a GPU's pointer, unless it is mapped.
 *
 * A mapped pointer is the memory itself: for the CPU on the host device and the pinned heap, and
 * otherwise in the GPU's primary context. It stays valid until it is freed, even if its lease is
 * lost or the daemon dies. Mapping needs a server on this host, and keeps one descriptor open.
 * Wait for your own GPU work before you ask the server to copy mapped memory. */
#ifndef GPUPOOL_MEMORY_H
#define GPUPOOL_MEMORY_H

#include "devices.h"
#include "leases.h"
#include <stdio.h>

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_alloc_options {
    size_t struct_size;
    size_t alignment;  /* A power of two up to 2 MiB. Default and least: 256. */
    const char *label; /* UTF-8, at most 256 bytes. */
    gpupool_heap heap;
    const char *element_type; /* What it is an array of, such as "float"; like a label. */
    size_t element_size;      /* If set, it must divide the size. */
    uint64_t mappable; /* Not 0: a process on the server's host can map it. Whole granules. */
    uint64_t mapped;   /* Not 0: it is mappable, and mapped into this process. */
} gpupool_alloc_options;

/* Allocates zeroed memory. A zero size gives NULL. */
GPUPOOL_FALLIBLE gpupool_alloc(gpupool_lease *lease, size_t size,
                               const gpupool_alloc_options *options, void **out);

/* Allocates `count` blocks, at most 4,096, in one call: all or none. `options` is for each. */
GPUPOOL_FALLIBLE gpupool_alloc_many(gpupool_lease *lease, const size_t *sizes, size_t count,
                                    const gpupool_alloc_options *options, void **out);

/* Frees an allocation by its first address; to be exact, it is one gpupool_decrement. NULL
 * succeeds; an unknown or interior pointer is GPUPOOL_INVALID_POINTER. After any other error the
 * pointer is gone all the same, and the library goes on telling the server; only if this process is
 * too short of memory to note the free does the pointer stay, to be freed again. A free may reach
 * the server a few milliseconds late, but unless it fails does so before this client's next call.
 */
GPUPOOL_FALLIBLE gpupool_free(gpupool_client *client, void *pointer);

/* Each range lies within one allocation, and may have any size. When a call returns, the bytes
 * have arrived. After a failure, the target range holds a mix of old and new bytes. */
GPUPOOL_FALLIBLE gpupool_write(gpupool_client *client, void *target, const void *source,
                               size_t size);
GPUPOOL_FALLIBLE gpupool_read(gpupool_client *client, void *target, const void *source,
                              size_t size);
GPUPOOL_FALLIBLE gpupool_fill(gpupool_client *client, void *target, uint8_t value, size_t size);
/* Device to device, without overlap. Between servers the bytes pass through this process. */
GPUPOOL_FALLIBLE gpupool_copy(gpupool_client *client, void *target, const void *source,
                              size_t size);

/* ---- Tracking, as in Kokkos ----
 *
 * Every allocation has a count, which starts at 1 and lives in this process. These calls take any
 * address inside a block, not one past its end, and make no RPC until the count reaches zero. */

/* An array of `count` elements. A zero size gives NULL, and one that overflows an error. The label
 * and the type take the place of those in `options`. */
GPUPOOL_FALLIBLE gpupool_alloc_array(gpupool_lease *lease, const char *label,
                                     const char *element_type, size_t element_size, size_t count,
                                     const gpupool_alloc_options *options, void **out);

/* NULL succeeds. At zero the block is freed, as by gpupool_free. */
GPUPOOL_FALLIBLE gpupool_increment(gpupool_client *client, const void *pointer);
GPUPOOL_FALLIBLE gpupool_decrement(gpupool_client *client, const void *pointer);

/* 0 for an address that is not tracked. */
GPUPOOL_API size_t gpupool_count(gpupool_client *client, const void *pointer);

/* *size goes in as the buffer's size and comes out as the size needed, NUL included. A NULL buffer
 * asks for that size. 257 bytes are always enough. */
GPUPOOL_FALLIBLE gpupool_query_label(gpupool_client *client, const void *pointer, char *buffer,
                                     size_t *size);

/* A line for each of this client's blocks, in address order. */
GPUPOOL_FALLIBLE gpupool_print_memory_view(gpupool_client *client, FILE *stream);

#ifdef __cplusplus
}
#endif

#endif
