/* MemoryService: Write, Read, Fill and Copy.
 *
 * A transfer is in one place at a time: waiting for its peer, or in the queue or the hands of a
 * worker of the device that its next piece is on. A read is in both at once, and goes on when both
 * are done. So none needs a lock, and each holds no thread and no pool memory while it waits. */
#include <stdlib.h>

#include "server/service/check.h"
#include "server/service/service.h"

/* How much a fill or a copy within a device does before it lets others have a turn. */
#define LOCAL_PIECE_BYTES (16 * MIB)

struct transfer {
    struct task task;
    struct rpc_call *call;
    struct service *service;

    /* What is left to do. A range shrinks from the front as it is done. */
    struct range *ranges;
    size_t range_count, next_range;
    uint64_t left_bytes;
    uint64_t counted_on; /* A bit for each device whose counters have this call. */

    struct rpc_buffer message; /* Write: the message in hand, and a reader of its data. */
    struct parts payload;
    uint64_t written_bytes;
    char *buffer; /* Read and Copy: the piece being gathered. */
    size_t buffered_bytes;
    uint8_t fill_value;

    /* Read: the next piece is gathered, into `message`, while the last is sent. */
    _Atomic bool are_both_running;
    gpupool_error *error;
    bool has_lost_reader;
};

static void finish(struct transfer *transfer, gpupool_error *error, struct rpc_buffer last)
{
    rpc_call_finish(transfer->call, error, last);
    rpc_buffer_clear(&transfer->message);
    free(transfer->ranges);
    free(transfer->buffer);
    free(transfer);
}

/* Whoever is last carries on. */
static bool is_last_to_end(struct transfer *transfer)
{
    return !atomic_exchange(&transfer->are_both_running, false);
}

static void fail(struct transfer *transfer, gpupool_error *error)
{
    transfer->error = error;
    if (is_last_to_end(transfer))
        finish(transfer, error, (struct rpc_buffer){0});
}

/* NULL if there is no memory, and then the call has been answered. */
static struct transfer *transfer_new(struct rpc_call *call)
{
    struct transfer *transfer = malloc(sizeof *transfer);
    if (transfer)
        *transfer = (struct transfer){.call = call, .service = rpc_call_context(call)};
    else
        rpc_call_reply(call, error_no_memory(), NULL);
    return transfer;
}

static struct device *device_of(const struct transfer *transfer, const struct range *range)
{
    return service_device_of(transfer->service, range->lease_id);
}

/* Checks them all first, so that a request with one bad range moves nothing. Targets come first. */
static gpupool_error *take_ranges(struct transfer *transfer, PbRange *const *ranges, size_t count,
                                  size_t target_count)
{
    TRY(check_count("ranges", count, MAX_BATCH_ITEMS));
    free(transfer->ranges);
    transfer->range_count = transfer->next_range = 0;
    if (!(transfer->ranges = calloc(count + 1, sizeof *transfer->ranges)))
        return error_no_memory();
    for (size_t i = 0; i < count; i++) {
        if (!ranges[i])
            return error_new(STATUS_INVALID_ARGUMENT, "the request lacks a range");
        struct range range = {ranges[i]->lease_id,   ranges[i]->allocation_id,  ranges[i]->offset,
                              ranges[i]->size_bytes, viewer_of(transfer->call), i < target_count};
        TRY(device_check_range(device_of(transfer, &range), &range));
        if (range.size_bytes)
            transfer->ranges[transfer->range_count++] = range;
        transfer->left_bytes += range.size_bytes;
    }
    return NULL;
}

/* Hands the next step to a worker of the range's device, unless the peer has gone. */
static void schedule(struct transfer *transfer, const struct range *range,
                     void (*run)(struct task *))
{
    transfer->task.run = run;
    if (rpc_call_is_cancelled(transfer->call))
        fail(transfer, error_new(STATUS_CANCELLED, "the call was cancelled"));
    else
        workers_submit(&device_of(transfer, range)->workers, &transfer->task);
}

static void schedule_next(struct transfer *transfer, void (*run)(struct task *))
{
    schedule(transfer, &transfer->ranges[transfer->next_range], run);
}

static struct transfer *transfer_of(struct task *task)
{
    return CONTAINER_OF(task, struct transfer, task);
}

static struct range cut_front(struct range *range, uint64_t most)
{
    struct range front = *range;
    front.size_bytes = min_u64(range->size_bytes, most);
    range->offset += front.size_bytes;
    range->size_bytes -= front.size_bytes;
    return front;
}

struct piece {
    struct device *device;
    struct range ranges[MAX_PIECE_RANGES];
    size_t count;
    uint64_t size_bytes;
    enum tally tally;
};

/* Takes up to `most` bytes of the next ranges, as long as they are on one device. */
static void cut_piece(struct transfer *transfer, uint64_t most, struct piece *out)
{
    out->device = device_of(transfer, &transfer->ranges[transfer->next_range]);
    uint64_t bit = UINT64_C(1) << out->device->config.index;
    out->tally = transfer->counted_on & bit ? TALLY_BYTES : TALLY_BYTES_AND_CALL;
    transfer->counted_on |= bit;
    out->count = out->size_bytes = 0;
    while (transfer->next_range < transfer->range_count && out->size_bytes < most &&
           out->count < MAX_PIECE_RANGES) {
        struct range *range = &transfer->ranges[transfer->next_range];
        if (device_of(transfer, range) != out->device)
            break;
        out->ranges[out->count] = cut_front(range, most - out->size_bytes);
        out->size_bytes += out->ranges[out->count++].size_bytes;
        transfer->next_range += range->size_bytes == 0;
    }
    transfer->left_bytes -= out->size_bytes;
}

/* ---- Write ---- */

static void on_write_message(void *state, struct rpc_buffer message);
static void write_piece(struct task *task);

static void continue_write(struct transfer *transfer, gpupool_error *error)
{
    if (error) {
        fail(transfer, error);
    } else if (transfer->left_bytes) {
        schedule_next(transfer, write_piece);
    } else {
        rpc_buffer_clear(&transfer->message);
        rpc_call_receive(transfer->call, on_write_message, transfer);
    }
}

static void write_piece(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    struct piece piece;
    cut_piece(transfer, PIECE_BYTES, &piece);
    transfer->written_bytes += piece.size_bytes;
    continue_write(transfer, device_write(piece.device, piece.ranges, piece.count,
                                          &transfer->payload, piece.tally));
}

static gpupool_error *decode_write(struct transfer *transfer)
{
    struct parts bytes;
    PbWriteRequest *request = NULL;
    TRY(rpc_buffer_read(&transfer->message, &bytes));
    TRY(wire_unpack_bulk(bytes, PB_TYPE(write_request), WRITE_DATA_FIELD, &request,
                         &transfer->payload));
    gpupool_error *error =
        take_ranges(transfer, request->ranges, request->n_ranges, request->n_ranges);
    wire_free(request);
    if (!error && transfer->left_bytes != transfer->payload.left_bytes)
        error = error_new(STATUS_INVALID_ARGUMENT,
                          "a message's ranges total %" PRIu64 " bytes, but its data has %zu",
                          transfer->left_bytes, transfer->payload.left_bytes);
    return error;
}

static void on_write_message(void *state, struct rpc_buffer message)
{
    struct transfer *transfer = state;
    transfer->message = message;
    if (message.bytes) {
        continue_write(transfer, decode_write(transfer));
        return;
    }
    PbWriteResponse reply = pb_write_response();
    reply.written_bytes = transfer->written_bytes;
    finish(transfer, NULL, rpc_buffer_pack(&reply));
}

void handle_write(struct rpc_call *call, const void *message)
{
    struct transfer *transfer = transfer_new(call);
    (void)message;
    if (transfer)
        continue_write(transfer, NULL);
}

/* ---- Read ---- */

static void read_piece(struct task *task);

static void on_piece_sent(void *state, bool is_sent);

static void continue_read(struct transfer *transfer)
{
    if (!is_last_to_end(transfer))
        return;
    if (transfer->error || transfer->has_lost_reader) {
        fail(transfer, transfer->error ? transfer->error
                                       : error_new(STATUS_CANCELLED, "the reader has gone"));
        return;
    }
    struct rpc_buffer message = transfer->message;
    transfer->message = (struct rpc_buffer){0};
    if (transfer->left_bytes == 0) {
        finish(transfer, NULL, message);
        return;
    }
    transfer->are_both_running = true;
    rpc_call_send(transfer->call, message, on_piece_sent, transfer);
    schedule_next(transfer, read_piece);
}

static void on_piece_sent(void *state, bool is_sent)
{
    struct transfer *transfer = state;
    transfer->has_lost_reader = !is_sent;
    continue_read(transfer);
}

static void read_piece(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    if (!transfer->buffer &&
        !(transfer->buffer = malloc(min_u64(transfer->left_bytes, PIECE_BYTES)))) {
        fail(transfer, error_no_memory());
        return;
    }
    struct piece piece;
    cut_piece(transfer, PIECE_BYTES - transfer->buffered_bytes, &piece);
    gpupool_error *error = device_read(piece.device, transfer->buffer + transfer->buffered_bytes,
                                       piece.ranges, piece.count, piece.tally);
    transfer->buffered_bytes += piece.size_bytes;
    if (error) {
        fail(transfer, error);
        return;
    }
    if (transfer->left_bytes && transfer->buffered_bytes < PIECE_BYTES) {
        schedule_next(transfer, read_piece);
        return;
    }

    transfer->message =
        rpc_buffer_bulk(NULL, READ_DATA_FIELD, transfer->buffer, transfer->buffered_bytes);
    transfer->buffer = NULL;
    transfer->buffered_bytes = 0;
    continue_read(transfer);
}

void handle_read(struct rpc_call *call, const void *message)
{
    const PbReadRequest *request = message;
    struct transfer *transfer = transfer_new(call);
    if (!transfer)
        return;
    gpupool_error *error = take_ranges(transfer, request->ranges, request->n_ranges, 0);
    if (error || transfer->left_bytes == 0)
        finish(transfer, error, (struct rpc_buffer){0});
    else
        schedule_next(transfer, read_piece);
}

/* ---- Fill and Copy ---- */

enum { TARGET, SOURCE };

/* Both have an empty reply, and are done when the target is. */
static void continue_local(struct transfer *transfer, gpupool_error *error, size_t next_on,
                           void (*run)(struct task *))
{
    if (error || transfer->ranges[TARGET].size_bytes == 0)
        finish(transfer, error, rpc_buffer_copy(NULL, 0));
    else
        schedule(transfer, &transfer->ranges[next_on], run);
}

static void fill_piece(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    struct range target = cut_front(&transfer->ranges[TARGET], LOCAL_PIECE_BYTES);
    continue_local(transfer,
                   device_fill(device_of(transfer, &target), &target, transfer->fill_value), TARGET,
                   fill_piece);
}

void handle_fill(struct rpc_call *call, const void *message)
{
    const PbFillRequest *request = message;
    struct transfer *transfer = transfer_new(call);
    if (!transfer)
        return;
    transfer->fill_value = (uint8_t)request->value;
    gpupool_error *error =
        request->value > UINT8_MAX
            ? error_new(STATUS_INVALID_ARGUMENT, "the value %u is not a byte", request->value)
            : take_ranges(transfer, &request->range, 1, 1);
    continue_local(transfer, error, TARGET, fill_piece);
}

static void copy_piece(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    struct range target = cut_front(&transfer->ranges[TARGET], LOCAL_PIECE_BYTES);
    struct range source = cut_front(&transfer->ranges[SOURCE], LOCAL_PIECE_BYTES);
    continue_local(transfer, device_copy(device_of(transfer, &target), &target, &source), TARGET,
                   copy_piece);
}

/* Between devices the bytes pass through host memory, which works for any pair of them. */
static void stage_in(struct task *task);

static void stage_out(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    struct range target = cut_front(&transfer->ranges[TARGET], PIECE_BYTES);
    struct iovec staged = {transfer->buffer, target.size_bytes};
    struct parts source = {.part = &staged, .left_bytes = staged.iov_len};
    continue_local(transfer,
                   device_write(device_of(transfer, &target), &target, 1, &source, TALLY_NOTHING),
                   SOURCE, stage_in);
}

static void stage_in(struct task *task)
{
    struct transfer *transfer = transfer_of(task);
    struct range source = cut_front(&transfer->ranges[SOURCE], PIECE_BYTES);
    if (!transfer->buffer && !(transfer->buffer = malloc(source.size_bytes)))
        fail(transfer, error_no_memory());
    else
        continue_local(
            transfer,
            device_read(device_of(transfer, &source), transfer->buffer, &source, 1, TALLY_NOTHING),
            TARGET, stage_out);
}

static gpupool_error *decode_copy(struct transfer *transfer, const PbCopyRequest *request)
{
    const PbRange *source = request->source, *target = request->target;
    TRY(take_ranges(transfer, (PbRange *[]){request->target, request->source}, 2, 1));
    if (source->size_bytes != target->size_bytes)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the source has %" PRIu64 " bytes and the target %" PRIu64,
                         source->size_bytes, target->size_bytes);
    if (source->allocation_id == target->allocation_id &&
        source->offset < target->offset + target->size_bytes &&
        target->offset < source->offset + source->size_bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");
    return NULL;
}

void handle_copy(struct rpc_call *call, const void *message)
{
    struct transfer *transfer = transfer_new(call);
    if (!transfer)
        return;
    gpupool_error *error = decode_copy(transfer, message);
    bool is_staged = !error && device_of(transfer, &transfer->ranges[SOURCE]) !=
                                   device_of(transfer, &transfer->ranges[TARGET]);
    continue_local(transfer, error, SOURCE, is_staged ? stage_in : copy_piece);
}
