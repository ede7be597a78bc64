#include "common/rpc/server/budget.h"

#include <sys/eventfd.h>

#include "common/rpc/server/call.h"

/* What a caller without an identity may send in one call. So much of any call passes before its
 * caller is known. */
#define SMALL_CALL_BYTES (16 * KIB)
/* gRPC keeps a whole block of its memory for a frame, however short that is. */
enum { SMALL_CALL_FRAMES = 8 };

#define STRANGERS_BYTES (8 * MIB)
/* Whatever others hold, a connection has room for a call that shows who it is, and a tenant for a
 * few of the largest messages. */
#define MIN_CONNECTION_BYTES (48 * KIB)
#define MIN_TENANT_BYTES (4 * MAX_MESSAGE_BYTES)

/* All calls wait in one queue of gRPC's, so a tenant may have only so many there. */
enum { MAX_QUEUED_CALLS = 256 };
/* gRPC drops some calls without a word, such as those that are cancelled in its queue. So calls
 * stop counting as queued if none of them has begun for this long. */
#define QUEUE_TIME (250 * MILLISECOND)
/* In one tick of a relay. This bounds the time that gRPC spends on a tenant's small frames. */
#define MAX_TENANT_TRANSIENT_BYTES (8 * MIB)

/* ---- Charging ---- */

/* Streams have odd ids, and their calls begin in that order. */
static uint64_t count_queued_calls(struct http2_connection *http2)
{
    uint32_t last_sent = http2->frames.last_labelled_id, last_begun = http2->last_begun_stream_id;
    if (last_sent <= http2->last_dequeued_stream_id)
        return 0;
    uint64_t now = monotonic_ns();
    bool has_moved = last_begun > http2->last_dequeued_stream_id;
    if (has_moved || !http2->charged.queued_calls)
        http2->dequeued_at = now;
    if (has_moved)
        http2->last_dequeued_stream_id = last_begun;
    else if (now - http2->dequeued_at > QUEUE_TIME)
        http2->last_dequeued_stream_id = last_sent;
    return (subtract_floor(last_sent, http2->last_dequeued_stream_id) + 1) / 2;
}

/* Takes what is `*charged` off one total, and puts `amount` on another or on the same. */
static void recharge(_Atomic uint64_t *charged, _Atomic uint64_t *from, _Atomic uint64_t *to,
                     uint64_t amount)
{
    if (from == to && amount == *charged)
        return;
    uint64_t former_amount = atomic_exchange(charged, amount);
    *to += amount;
    SUBTRACT(*from, former_amount);
}

static void update_server_total(struct budget *budget, uint64_t former_bytes, uint64_t bytes)
{
    if (bytes > former_bytes)
        budget->held_bytes += bytes - former_bytes;
    else if (bytes < former_bytes)
        SUBTRACT(budget->held_bytes, former_bytes - bytes);
}

static void wake_relays(const struct budget *budget)
{
    for (size_t i = 0; i < budget->wake_signal_count; i++)
        (void)eventfd_write(budget->wake_signals[i], 1);
}

void budget_update(struct http2_connection *http2)
{
    const struct frames *frames = &http2->frames;
    INVARIANT(is_on_thread(http2->connection->owner));
    INVARIANT(frames->transient_bytes <= frames->held_bytes);
    struct connection_group *group = http2->connection->group, *former_group = http2->charged_group;
    struct load *own = &http2->charged, *from = &former_group->load, *to = &group->load;
    uint64_t queued_calls = count_queued_calls(http2);
    bool has_fewer_calls = queued_calls < own->queued_calls;

    update_server_total(http2->budget, own->held_bytes, frames->held_bytes);
    recharge(&own->held_bytes, &from->held_bytes, &to->held_bytes, frames->held_bytes);
    recharge(&own->transient_bytes, &from->transient_bytes, &to->transient_bytes,
             frames->transient_bytes);
    recharge(&own->queued_calls, &from->queued_calls, &to->queued_calls, queued_calls);
    http2->charged_group = group;
    if (has_fewer_calls && atomic_exchange(&former_group->awaits_fewer_calls, false))
        wake_relays(http2->budget);
}

/* ---- What may pass ---- */

static bool is_keeping_grpc_busy(const struct http2_connection *http2, uint64_t bytes)
{
    struct connection_group *group = http2->charged_group;
    if (group->load.queued_calls >= MAX_QUEUED_CALLS) {
        group->awaits_fewer_calls = true;
        return true;
    }
    return group->load.transient_bytes > MAX_TENANT_TRANSIENT_BYTES &&
           http2->charged.transient_bytes + bytes > MIN_CONNECTION_BYTES;
}

static bool is_small_call(const struct stream_state *stream)
{
    return stream->message_bytes <= SMALL_CALL_BYTES &&
           stream->data_bytes <= SMALL_CALL_BYTES + MESSAGE_PREFIX_BYTES &&
           stream->data_frames <= SMALL_CALL_FRAMES;
}

/* Small calls, such as renewals, still pass when a tenant's large ones have all they can get. */
static bool has_room_for_small_call(const struct http2_connection *http2, uint64_t bytes)
{
    const struct connection_group *group = http2->charged_group;
    uint64_t room = STRANGERS_BYTES;
    if (group->tenant)
        room = http2->budget->room_bytes / 2 + 2 * MIN_TENANT_BYTES;
    return group->load.held_bytes + bytes <= room ||
           http2->charged.held_bytes + bytes <= MIN_CONNECTION_BYTES;
}

/* A tenant may hold as much as is still free, so that each leaves room for the next. */
static uint64_t room_for_large_calls(const struct budget *budget)
{
    return max_u64(subtract_floor(budget->room_bytes, budget->held_bytes), MIN_TENANT_BYTES);
}

static gpupool_error *check_large_call(const struct http2_connection *http2,
                                       const struct stream_state *stream, uint64_t bytes)
{
    if (stream->message_bytes > MAX_MESSAGE_BYTES)
        return call_too_large(stream->message_bytes);
    if (!stream->is_trusted)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "a caller without an identity may send %" PRIu64 " bytes in a call",
                         SMALL_CALL_BYTES);
    uint64_t held = http2->connection->group->load.held_bytes;
    if (held + bytes > room_for_large_calls(http2->budget))
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "the server holds %" PRIu64 " bytes of this tenant's messages, which is "
                         "its share; send fewer at once",
                         held);
    return NULL;
}

/* The common case, which takes no lock: the stream is known to be a tenant's, and that has room. */
static bool has_room_for_large_call(const struct http2_connection *http2,
                                    const struct stream_state *stream, uint64_t bytes)
{
    if (!stream->is_trusted)
        return false;
    gpupool_error *error = check_large_call(http2, stream, bytes);
    bool has_room = error == NULL;
    error_free(error);
    return has_room;
}

/* Finds the stream's call to learn whose it is, and cuts it off if it may not send the bytes. They
 * wait while the call has not begun, and from its refusal until gRPC has closed the stream. */
static bool admit_large_call(struct http2_connection *http2, struct stream_state *stream,
                             uint64_t bytes)
{
    uv_mutex_t *lock = &http2->all->table->lock;
    uv_mutex_lock(lock);
    struct rpc_call *call = LIST_FIRST(&http2->calls);
    while (call && call->stream_id != stream->id)
        call = LIST_NEXT(call, in_connection);
    stream->is_trusted = call && call->pass.holder && http2->connection->group->tenant;
    if (call && !call->refusal)
        call_cut_off(call, check_large_call(http2, stream, bytes));
    bool is_admitted = call && !call->refusal;
    uv_mutex_unlock(lock);
    return is_admitted;
}

static bool may_pass_now(struct http2_connection *http2, struct stream_state *stream,
                         uint64_t bytes)
{
    budget_update(http2);
    if (!stream && http2->charged_group->tenant && is_keeping_grpc_busy(http2, bytes))
        return false;
    if (!stream || is_small_call(stream))
        return has_room_for_small_call(http2, bytes);
    return has_room_for_large_call(http2, stream, bytes) || admit_large_call(http2, stream, bytes);
}

static bool may_pass(void *context, struct stream_state *stream, uint64_t bytes)
{
    struct http2_connection *http2 = context;
    if (may_pass_now(http2, stream, bytes))
        return true;
    /* It asks again, since a call that began just before this line would not wake the relay. */
    http2->awaits_call = true;
    return may_pass_now(http2, stream, bytes);
}

/* ---- A connection's start and end ---- */

void budget_add(struct budget *budget, struct http2_connection *http2)
{
    http2->budget = budget;
    http2->charged_group = http2->connection->group;
    http2->frames.may_pass = may_pass;
    http2->frames.context = http2;
}

void budget_remove(struct http2_connection *http2)
{
    frames_clear(&http2->frames);
    http2->last_dequeued_stream_id = http2->frames.last_labelled_id;
    budget_update(http2);
}
