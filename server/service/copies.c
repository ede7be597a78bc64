/* MemoryService: Fill and Copy. One is in the queue or the hands of a worker of the device that its
 * next piece is on, so it needs no lock. */
#include <stdlib.h>

#include "server/service/route.h"

/* How much is done within a device before others have a turn. */
#define LOCAL_PIECE_BYTES (16 * MIB)

struct copy {
    struct task task;
    struct rpc_call *call;
    struct route target, source;
    char *buffer; /* Between devices the bytes pass through host memory, which suits any pair. */
    uint8_t fill_value;
};

/* NULL if there is no memory, and then the call has been answered. */
static struct copy *copy_new(struct rpc_call *call)
{
    struct copy *copy = calloc(1, sizeof *copy);
    if (copy)
        copy->call = call;
    else
        rpc_call_reply(call, error_no_memory(), NULL);
    return copy;
}

static struct copy *copy_of(struct task *task)
{
    return CONTAINER_OF(task, struct copy, task);
}

/* Answers once the target is done, and otherwise has `run` called on the device of `side`. */
static void carry_on(struct copy *copy, gpupool_error *error, const struct route *side,
                     void (*run)(struct task *))
{
    if (!error && rpc_call_is_cancelled(copy->call))
        error = error_new(STATUS_CANCELLED, "the call was cancelled");
    if (!error && copy->target.left_bytes) {
        copy->task.run = run;
        workers_submit(&route_device(side, copy->call)->workers, &copy->task);
        return;
    }
    rpc_call_finish(copy->call, error, rpc_buffer_copy(NULL, 0));
    free(copy->target.ranges);
    free(copy->source.ranges);
    free(copy->buffer);
    free(copy);
}

static void fill_piece(struct task *task)
{
    struct copy *copy = copy_of(task);
    struct device *device = route_device(&copy->target, copy->call);
    struct range target = route_step(&copy->target, LOCAL_PIECE_BYTES);
    carry_on(copy, device_fill(device, &target, copy->fill_value), &copy->target, fill_piece);
}

void handle_fill(struct rpc_call *call, const void *message)
{
    const PbFillRequest *request = message;
    struct copy *copy = copy_new(call);
    if (!copy)
        return;
    copy->fill_value = (uint8_t)request->value;
    gpupool_error *error =
        request->value > UINT8_MAX
            ? error_new(STATUS_INVALID_ARGUMENT, "the value %u is not a byte", request->value)
            : route_decode(call, &request->range, 1, true, &copy->target);
    rpc_call_drop_request(call);
    carry_on(copy, error, &copy->target, fill_piece);
}

static void copy_piece(struct task *task)
{
    struct copy *copy = copy_of(task);
    struct device *device = route_device(&copy->target, copy->call);
    struct range target = route_step(&copy->target, LOCAL_PIECE_BYTES);
    struct range source = route_step(&copy->source, LOCAL_PIECE_BYTES);
    carry_on(copy, device_copy(device, &target, &source), &copy->target, copy_piece);
}

static void stage_in(struct task *task);

static void stage_out(struct task *task)
{
    struct copy *copy = copy_of(task);
    struct device *device = route_device(&copy->target, copy->call);
    struct range target = route_step(&copy->target, PIECE_BYTES);
    struct iovec staged = {copy->buffer, target.size_bytes};
    struct parts source = {.part = &staged, .left_bytes = staged.iov_len};
    carry_on(copy, device_write(device, &target, 1, &source, TALLY_NOTHING), &copy->source,
             stage_in);
}

static void stage_in(struct task *task)
{
    struct copy *copy = copy_of(task);
    struct device *device = route_device(&copy->source, copy->call);
    struct range source = route_step(&copy->source, PIECE_BYTES);
    gpupool_error *error = copy->buffer || (copy->buffer = malloc(source.size_bytes))
                               ? device_read(device, copy->buffer, &source, 1, TALLY_NOTHING)
                               : error_no_memory();
    carry_on(copy, error, &copy->target, stage_out);
}

static gpupool_error *decode_copy(struct copy *copy, const PbCopyRequest *request)
{
    TRY(route_decode(copy->call, &request->target, 1, true, &copy->target));
    TRY(route_decode(copy->call, &request->source, 1, false, &copy->source));
    if (copy->source.left_bytes != copy->target.left_bytes)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the source has %" PRIu64 " bytes and the target %" PRIu64,
                         copy->source.left_bytes, copy->target.left_bytes);
    if (routes_may_overlap(&copy->source, &copy->target))
        return error_new(STATUS_INVALID_ARGUMENT, "the source and the target overlap");
    return NULL;
}

void handle_copy(struct rpc_call *call, const void *message)
{
    struct copy *copy = copy_new(call);
    if (!copy)
        return;
    gpupool_error *error = decode_copy(copy, message);
    rpc_call_drop_request(call);
    bool is_staged = !error && copy->target.left_bytes &&
                     route_device(&copy->source, call) != route_device(&copy->target, call);
    carry_on(copy, error, &copy->source, is_staged ? stage_in : copy_piece);
}
