#include "server/service/leg.h"

/* Moves the next ranges, as long as they are on one device and fit a piece. */
static gpupool_error *move_piece(struct leg *leg)
{
    struct range ranges[MAX_PIECE_RANGES];
    struct device *device = route_device(&leg->route, leg->call);
    size_t count = 0;
    uint64_t size_bytes = 0;
    while (leg->route.left_bytes && size_bytes < PIECE_BYTES && count < MAX_PIECE_RANGES &&
           route_device(&leg->route, leg->call) == device) {
        ranges[count] = route_step(&leg->route, PIECE_BYTES - size_bytes);
        size_bytes += ranges[count++].size_bytes;
    }

    uint64_t bit = UINT64_C(1) << device->config.index;
    enum tally tally =
        atomic_fetch_or(leg->counted_on, bit) & bit ? TALLY_BYTES : TALLY_BYTES_AND_CALL;
    if (!leg->target)
        return device_write(device, ranges, count, &leg->source, tally);
    leg->target += size_bytes;
    return device_read(device, leg->target - size_bytes, ranges, count, tally);
}

static void take_turn(struct task *task)
{
    struct leg *leg = CONTAINER_OF(task, struct leg, task);
    gpupool_error *error = rpc_call_is_cancelled(leg->call)
                               ? error_new(STATUS_CANCELLED, "the call was cancelled")
                               : move_piece(leg);
    if (error || !leg->route.left_bytes)
        leg->on_end(leg, error);
    else
        leg_start(leg);
}

void leg_start(struct leg *leg)
{
    leg->task.run = take_turn;
    workers_submit(&route_device(&leg->route, leg->call)->workers, &leg->task);
}
