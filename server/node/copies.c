#include "server/node/copies.h"

#include <stdlib.h>

#include "server/node/transfer.h"

/* How much is done within a device before others have a turn. */
#define LOCAL_PIECE_BYTES (16 * MIB)

struct copy {
    struct transfer transfer;
    struct caller caller;
    struct range_cursor target, source;
    char *buffer; /* Between devices the bytes pass through host memory, which suits any pair. */
    uint8_t fill_value;
};

static struct copy *copy_of(struct transfer *transfer)
{
    return CONTAINER_OF(transfer, struct copy, transfer);
}

static void finish(struct transfer *transfer, gpupool_error *error)
{
    struct copy *copy = copy_of(transfer);
    if (!error)
        error = caller_check_cancelled(&copy->caller);
    caller_finish(&copy->caller, error, NULL);
    range_cursor_close(&copy->target);
    range_cursor_close(&copy->source);
    free(copy->buffer);
    free(copy);
}

/* NULL if there is no memory, and then the call has been ended. */
static struct copy *copy_new(const struct caller *caller)
{
    struct copy *copy = calloc(1, sizeof *copy);
    if (!copy) {
        caller_finish(caller, error_no_memory(), NULL);
        return NULL;
    }
    copy->caller = *caller;
    copy->transfer =
        (struct transfer){.caller = &copy->caller, .cursor = &copy->target, .on_end = finish};
    return copy;
}

/* Takes the error, which is that of the request's checks. */
static void start(struct copy *copy, gpupool_error *error)
{
    caller_drop_request(&copy->caller);
    if (error || !copy->target.left_bytes)
        finish(&copy->transfer, error);
    else
        transfer_start(&copy->transfer);
}

/* ---- Fill ---- */

static gpupool_error *fill_piece(struct transfer *transfer, struct device *device)
{
    struct copy *copy = copy_of(transfer);
    struct alloc_range target = range_cursor_step(&copy->target, LOCAL_PIECE_BYTES);
    return device_fill(device, &target, copy->fill_value);
}

static gpupool_error *prepare_fill(struct copy *copy, struct range_list target, uint32_t value)
{
    if (value > UINT8_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the value %u is not a byte", value);
    copy->fill_value = (uint8_t)value;
    copy->transfer.move_piece = fill_piece;
    return range_cursor_open(&copy->target, &copy->caller, target, RANGES_TO_WRITE);
}

void node_fill(const struct caller *caller, struct range_list target, uint32_t value)
{
    struct copy *copy = copy_new(caller);
    if (copy)
        start(copy, prepare_fill(copy, target, value));
}

/* ---- Copy ---- */

static gpupool_error *copy_piece(struct transfer *transfer, struct device *device)
{
    struct copy *copy = copy_of(transfer);
    struct alloc_range target = range_cursor_step(&copy->target, LOCAL_PIECE_BYTES);
    struct alloc_range source = range_cursor_step(&copy->source, LOCAL_PIECE_BYTES);
    INVARIANT(source.size_bytes == target.size_bytes);
    return device_copy(device, &target, &source);
}

/* Between two devices, each piece is read into the buffer and then written from it. */
static gpupool_error *read_piece(struct transfer *transfer, struct device *device);

static gpupool_error *write_piece(struct transfer *transfer, struct device *device)
{
    struct copy *copy = copy_of(transfer);
    struct alloc_range target = range_cursor_step(&copy->target, PIECE_BYTES);
    struct iovec staged = {copy->buffer, target.size_bytes};
    struct iov_reader source = {.iov = &staged, .left_bytes = staged.iov_len};
    INVARIANT(copy->source.left_bytes == copy->target.left_bytes);
    transfer->cursor = &copy->source;
    transfer->move_piece = read_piece;
    return device_write(device, &target, 1, &source, COUNT_NOTHING);
}

static gpupool_error *read_piece(struct transfer *transfer, struct device *device)
{
    struct copy *copy = copy_of(transfer);
    struct alloc_range source = range_cursor_step(&copy->source, PIECE_BYTES);
    /* No piece is larger than the first. */
    if (!copy->buffer)
        copy->buffer = malloc(source.size_bytes);
    if (!copy->buffer)
        return error_no_memory();
    transfer->cursor = &copy->target;
    transfer->move_piece = write_piece;
    return device_read(device, copy->buffer, &source, 1, COUNT_NOTHING);
}

static gpupool_error *prepare_copy(struct copy *copy, struct range_list target,
                                   struct range_list source)
{
    const struct node *node = copy->caller.node;
    INVARIANT(target.count == 1 && source.count == 1);
    TRY(range_cursor_open(&copy->target, &copy->caller, target, RANGES_TO_WRITE));
    TRY(range_cursor_open(&copy->source, &copy->caller, source, RANGES_TO_READ));
    if (copy->source.left_bytes != copy->target.left_bytes)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the source has %" PRIu64 " bytes and the target %" PRIu64,
                         copy->source.left_bytes, copy->target.left_bytes);
    if (range_cursors_may_overlap(&copy->source, &copy->target))
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");

    copy->transfer.cursor = &copy->source;
    copy->transfer.move_piece = copy_piece;
    if (copy->source.left_bytes &&
        range_cursor_device(&copy->source, node) != range_cursor_device(&copy->target, node))
        copy->transfer.move_piece = read_piece;
    return NULL;
}

void node_copy(const struct caller *caller, struct range_list target, struct range_list source)
{
    struct copy *copy = copy_new(caller);
    if (copy)
        start(copy, prepare_copy(copy, target, source));
}
