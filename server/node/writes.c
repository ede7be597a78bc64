#include "server/node/writes.h"

static struct write_slot *find_slot(struct write_call *call, enum slot_state state)
{
    INVARIANT(holds_mutex(&call->lock));
    for (size_t i = 0; i < CHUNKS_AT_ONCE; i++)
        if (call->slots[i].state == state)
            return &call->slots[i];
    return NULL;
}

static size_t index_of(const struct write_slot *slot)
{
    return (size_t)(slot - slot->call->slots);
}

static void clear_slot(struct write_slot *slot)
{
    slot->call->ops->clear(slot->call, index_of(slot));
    range_cursor_close(&slot->chunk.cursor);
    slot->state = SLOT_EMPTY;
}

static void on_written(struct transfer *transfer, gpupool_error *error);

static void start_waiting_chunk(struct write_call *call)
{
    struct write_slot *waiting = find_slot(call, SLOT_WAITING);
    if (!waiting)
        return;
    if (call->error) {
        clear_slot(waiting);
        return;
    }
    struct write_slot *writing = find_slot(call, SLOT_WRITING);
    if (writing && range_cursors_may_overlap(&writing->chunk.cursor, &waiting->chunk.cursor))
        return;
    waiting->state = SLOT_WRITING;
    chunk_start(&waiting->chunk, &call->caller, on_written);
}

static bool wants_messages(const struct write_call *call)
{
    return !call->error && !call->has_all_messages;
}

static void receive_next(struct write_call *call)
{
    struct write_slot *empty = find_slot(call, SLOT_EMPTY);
    if (!empty || find_slot(call, SLOT_RECEIVING))
        return;
    empty->state = SLOT_RECEIVING;
    call->ops->receive(call, index_of(empty));
}

/* Not while a chunk is being written: no byte may land after the answer. */
static void answer_if_done(struct write_call *call)
{
    if (call->is_answered || find_slot(call, SLOT_WRITING))
        return;
    INVARIANT(!find_slot(call, SLOT_WAITING));
    call->is_answered = true;
    call->has_all_messages = true;
    call->ops->finish(call, call->error, call->written_bytes);
    call->error = NULL;
}

/* Does what has become possible. */
static void advance_and_unlock(struct write_call *call)
{
    start_waiting_chunk(call);
    if (wants_messages(call))
        receive_next(call);
    else
        answer_if_done(call);

    bool is_over = call->is_answered && !find_slot(call, SLOT_RECEIVING);
    uv_mutex_unlock(&call->lock);
    if (is_over) {
        uv_mutex_destroy(&call->lock);
        call->ops->destroy(call);
    }
}

static void on_written(struct transfer *transfer, gpupool_error *error)
{
    struct write_slot *slot = CONTAINER_OF(transfer, struct write_slot, chunk.transfer);
    struct write_call *call = slot->call;
    /* Freeing a large message takes a while, so that comes before the lock. */
    call->ops->clear(call, index_of(slot));
    uv_mutex_lock(&call->lock);
    INVARIANT(slot->state == SLOT_WRITING && !call->is_answered);
    call->error = error_first(call->error, error);
    clear_slot(slot);
    advance_and_unlock(call);
}

gpupool_error *write_accept(struct write_call *call, size_t slot, struct range_list ranges,
                            struct iov_reader bytes)
{
    struct chunk *chunk = &call->slots[slot].chunk;
    INVARIANT(holds_mutex(&call->lock) && call->slots[slot].state == SLOT_RECEIVING);
    *chunk = (struct chunk){.source = bytes, .counted_on = &call->counted_on};
    TRY(range_cursor_open(&chunk->cursor, &call->caller, ranges, RANGES_TO_WRITE));
    if (chunk->cursor.left_bytes != bytes.left_bytes)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a message's ranges total %" PRIu64 " bytes, but its data has %zu",
                         chunk->cursor.left_bytes, bytes.left_bytes);
    call->written_bytes += bytes.left_bytes;
    return NULL;
}

void write_on_received(struct write_call *call, bool has_message)
{
    uv_mutex_lock(&call->lock);
    struct write_slot *slot = find_slot(call, SLOT_RECEIVING);
    INVARIANT(slot);
    if (wants_messages(call) && has_message) {
        call->error = call->ops->decode(call, index_of(slot));
    } else if (wants_messages(call)) {
        /* Or a fence would report a write that it has cut short as a success. */
        call->error = caller_check_cancelled(&call->caller);
        call->has_all_messages = true;
    }
    if (wants_messages(call) && slot->chunk.cursor.left_bytes)
        slot->state = SLOT_WAITING;
    else
        clear_slot(slot);
    advance_and_unlock(call);
}

void node_write(struct write_call *call, const struct caller *caller, const struct write_ops *ops)
{
    *call =
        (struct write_call){.caller = *caller, .ops = ops, .counted_on = counted_at_start(caller)};
    for (size_t i = 0; i < CHUNKS_AT_ONCE; i++)
        call->slots[i].call = call;
    uv_mutex_init(&call->lock);
    uv_mutex_lock(&call->lock);
    advance_and_unlock(call);
}
