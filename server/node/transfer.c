#include "server/node/transfer.h"

static struct device *next_device(const struct transfer *transfer)
{
    return range_cursor_device(transfer->cursor, transfer->caller->node);
}

static void take_turn(struct task *task)
{
    struct transfer *transfer = CONTAINER_OF(task, struct transfer, task);
    INVARIANT(!node_has_device_locked(transfer->caller->node));
    gpupool_error *error = caller_check_cancelled(transfer->caller);
    if (!error)
        error = transfer->move_piece(transfer, next_device(transfer));
    if (error || !transfer->cursor->left_bytes)
        transfer->on_end(transfer, error);
    else
        transfer_start(transfer);
}

void transfer_start(struct transfer *transfer)
{
    transfer->task = (struct task){.in_queue.tenant = transfer->caller->tenant, .run = take_turn};
    workers_submit(&next_device(transfer)->workers, &transfer->task);
}
