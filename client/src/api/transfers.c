/* Writes and reads that run in the background. */
#include <stdlib.h>

#include "client/src/api/enter.h"
#include "client/src/base/encode.h"
#include "client/src/memory/blocks.h"
#include "client/src/memory/transfer_thread.h"

static gpupool_error *find_range(gpupool_client *client, enum direction direction,
                                 const gpupool_piece *piece, struct remote_range *out)
{
    const void *host = direction == TO_DEVICE ? piece->source : piece->target;
    const void *pointer = direction == TO_DEVICE ? piece->target : piece->source;
    if (!host)
        return error_new(STATUS_INVALID_ARGUMENT, "its host memory is NULL");
    return blocks_find_range(client, pointer, piece->size, host, out);
}

static gpupool_error *start(gpupool_client *client, enum direction direction,
                            const gpupool_piece *pieces, size_t count, gpupool_transfer **out)
{
    struct remote_range *ranges = reallocarray(NULL, max_u64(count, 1), sizeof *ranges);
    if (!ranges)
        return error_no_memory();
    size_t range_count = 0;
    gpupool_error *error = NULL;
    for (size_t i = 0; i < count && !error; i++) {
        if (pieces[i].size == 0)
            continue;
        error = find_range(client, direction, &pieces[i], &ranges[range_count]);
        if (error)
            error = error_wrap(error, "piece %zu", i);
        else
            range_count++;
    }
    if (!error)
        error = transfer_start(client, direction, ranges, range_count, out);
    free(ranges);
    return error;
}

gpupool_error *gpupool_write_async(gpupool_client *client, const gpupool_piece *pieces,
                                   size_t count, gpupool_transfer **out)
{
    ENTER(client, (pieces || count == 0) && out);
    return start(client, TO_DEVICE, pieces, count, out);
}

gpupool_error *gpupool_read_async(gpupool_client *client, const gpupool_piece *pieces, size_t count,
                                  gpupool_transfer **out)
{
    ENTER(client, (pieces || count == 0) && out);
    return start(client, TO_HOST, pieces, count, out);
}

int gpupool_transfer_wait(gpupool_transfer *transfer, uint64_t timeout_ms)
{
    /* In a forked child nothing would end it, and finishing it fails at once. */
    if (!transfer || rpc_is_forked())
        return 1;
    return transfer_wait(transfer, monotonic_ns() + from_milliseconds(timeout_ms));
}

gpupool_error *gpupool_transfer_descriptor(gpupool_transfer *transfer, int *out)
{
    ENTER(transfer, out);
    return transfer_descriptor(transfer, out);
}

void gpupool_transfer_cancel(gpupool_transfer *transfer)
{
    if (transfer && !rpc_is_forked())
        transfer_cancel(transfer);
}

gpupool_error *gpupool_transfer_finish(gpupool_transfer *transfer)
{
    if (!transfer)
        return NULL;
    TRY(rpc_enter());
    return transfer_finish(transfer);
}
