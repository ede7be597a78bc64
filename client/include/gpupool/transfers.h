/* Asynchronous, scattered copies.
 *
 * Order:   On each server, one client's transfers take effect in the order of their submission, and
 *          a transfer's pieces in the order of its list. Nothing orders different servers, or a
 *          transfer and any other call.
 * Failure: A piece that is not within a live allocation fails the submission, and nothing moves.
 *          After a later failure or a cancel, each target holds a mix of old and new bytes. Later
 *          transfers run all the same.
 * Memory:  The list is copied. The host memory that it points to is the library's until the
 *          transfer has ended. */
#ifndef GPUPOOL_TRANSFERS_H
#define GPUPOOL_TRANSFERS_H

#include "client.h"

#ifdef __cplusplus
extern "C" {
#endif

typedef struct gpupool_transfer gpupool_transfer;

/* This struct never grows. An empty piece is skipped. */
typedef struct gpupool_piece {
    void *target;
    const void *source;
    size_t size;
} gpupool_piece;

/* They return at once. The pieces may lie on any devices and servers. */
GPUPOOL_FALLIBLE gpupool_write_async(gpupool_client *client, const gpupool_piece *pieces,
                                     size_t count, gpupool_transfer **out);
GPUPOOL_FALLIBLE gpupool_read_async(gpupool_client *client, const gpupool_piece *pieces,
                                    size_t count, gpupool_transfer **out);

/* Not 0 if it has ended, or does within the time. A time of 0 polls. */
GPUPOOL_API int gpupool_transfer_wait(gpupool_transfer *transfer, uint64_t timeout_ms);

/* For poll or an event loop: it is readable once the transfer has ended. It is the transfer's, so
 * neither read it nor close it. */
GPUPOOL_FALLIBLE gpupool_transfer_descriptor(gpupool_transfer *transfer, int *out);

/* Asks it to end soon, with GPUPOOL_CANCELLED unless it is done first. No byte lands after that
 * end, unless the server failed to answer. */
GPUPOOL_API void gpupool_transfer_cancel(gpupool_transfer *transfer);

/* Waits for its end, destroys it and gives its result. Every transfer needs this, even after
 * gpupool_disconnect, which cancels it. Takes NULL. */
GPUPOOL_FALLIBLE gpupool_transfer_finish(gpupool_transfer *transfer);

#ifdef __cplusplus
}
#endif

#endif
