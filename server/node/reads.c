#include "server/node/reads.h"

#include <stdlib.h>

#include "server/node/chunk.h"

struct read_slot {
    struct chunk chunk;
    struct read_call *call;
    struct iovec bytes;
    bool is_gathered;
};

struct read_call {
    struct caller caller;
    const struct read_ops *ops;
    _Atomic uint64_t counted_on;

    uv_mutex_t lock;
    struct range_cursor rest;
    struct read_slot slots[CHUNKS_AT_ONCE]; /* A ring. */
    uint64_t begun_count, gathered_count, sent_count;
    bool is_sending;
    gpupool_error *error;
};

static void advance_and_unlock(struct read_call *call);

static void on_gathered(struct transfer *transfer, gpupool_error *error)
{
    struct read_slot *slot = CONTAINER_OF(transfer, struct read_slot, chunk.transfer);
    struct read_call *call = slot->call;
    uv_mutex_lock(&call->lock);
    call->error = error_first(call->error, error);
    call->gathered_count++;
    slot->is_gathered = true;
    advance_and_unlock(call);
}

static void on_sent(void *state, bool is_sent)
{
    struct read_call *call = state;
    uv_mutex_lock(&call->lock);
    INVARIANT(call->is_sending);
    call->is_sending = false;
    if (!is_sent && !call->error)
        call->error = error_new(STATUS_CANCELLED, "the reader has gone");
    advance_and_unlock(call);
}

static gpupool_error *begin_chunk(struct read_call *call)
{
    size_t size_bytes = min_u64(call->rest.left_bytes, PIECE_BYTES);
    char *bytes = malloc(size_bytes);
    if (!bytes)
        return error_no_memory();
    struct read_slot *slot = &call->slots[call->begun_count % CHUNKS_AT_ONCE];
    INVARIANT(!slot->bytes.iov_base);
    call->begun_count++;
    *slot = (struct read_slot){
        .chunk = {.cursor = range_cursor_split(&call->rest, size_bytes),
                  .target = bytes,
                  .counted_on = &call->counted_on},
        .call = call,
        .bytes = {bytes, size_bytes},
    };
    chunk_start(&slot->chunk, &call->caller, on_gathered);
    return NULL;
}

/* Empty unless the oldest chunk can go now. */
static struct iovec take_oldest(struct read_call *call)
{
    struct read_slot *slot = &call->slots[call->sent_count % CHUNKS_AT_ONCE];
    if (call->error || call->is_sending || !slot->is_gathered)
        return (struct iovec){0};
    struct iovec bytes = slot->bytes;
    *slot = (struct read_slot){0};
    call->sent_count++;
    return bytes;
}

static void finish(struct read_call *call, struct iovec last_chunk)
{
    INVARIANT(call->gathered_count == call->begun_count);
    call->ops->finish(call->caller.call, call->error, last_chunk);
    for (size_t i = 0; i < CHUNKS_AT_ONCE; i++)
        free(call->slots[i].bytes.iov_base);
    range_cursor_close(&call->rest);
    uv_mutex_destroy(&call->lock);
    free(call);
}

/* Does what has become possible. */
static void advance_and_unlock(struct read_call *call)
{
    INVARIANT(holds_mutex(&call->lock));
    INVARIANT(call->sent_count <= call->gathered_count &&
              call->gathered_count <= call->begun_count);
    struct iovec next = take_oldest(call);
    while (!call->error && call->rest.left_bytes &&
           call->begun_count - call->sent_count < CHUNKS_AT_ONCE)
        call->error = begin_chunk(call);

    /* After an error nothing more is sent, but the workers must still hand their chunks back. */
    uint64_t done_count = call->error ? call->gathered_count : call->sent_count;
    bool is_over = done_count == call->begun_count && !call->is_sending;
    if (next.iov_base && !is_over) {
        call->is_sending = true;
        call->ops->send(call->caller.call, next, on_sent, call);
    }
    uv_mutex_unlock(&call->lock);
    if (is_over)
        finish(call, next);
}

void node_read(const struct caller *caller, struct range_list ranges, const struct read_ops *ops)
{
    struct read_call *call = calloc(1, sizeof *call);
    if (!call) {
        caller_finish(caller, error_no_memory(), NULL);
        return;
    }
    call->caller = *caller;
    call->counted_on = counted_at_start(caller);
    call->ops = ops;
    call->error = range_cursor_open(&call->rest, caller, ranges, RANGES_TO_READ);
    caller_drop_request(caller);
    uv_mutex_init(&call->lock);
    uv_mutex_lock(&call->lock);
    advance_and_unlock(call);
}
