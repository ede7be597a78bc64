#include "common/rpc/server/call.h"

#include <stdlib.h>

#include "common/messages.h"
#include "common/rpc/status.h"

/* How many calls gRPC is asked for ahead of time. */
enum { REQUESTED_CALLS = 32 };

static void leave_connection(struct rpc_call *call)
{
    if (!call->is_in_connection)
        return;
    uv_mutex_t *lock = &call->set->connections->table->lock;
    uv_mutex_lock(lock);
    LIST_REMOVE(call, in_connection);
    SUBTRACT(call->http2->connection->call_count, 1);
    uv_mutex_unlock(lock);
}

static void call_unref(struct rpc_call *call)
{
    /* NOLINTBEGIN(clang-analyzer-unix.Malloc): it cannot count references. */
    INVARIANT(call->references > 0);
    if (--call->references)
        return;
    /* NOLINTEND(clang-analyzer-unix.Malloc) */
    INVARIANT(call->is_finished || !call->arrived_at);
    /* It leaves both lists first, since whoever finds it in one may still cut it off. */
    struct call_set *set = call->set;
    uv_mutex_lock(&set->lock);
    LIST_REMOVE(call, in_set);
    uv_mutex_unlock(&set->lock);
    leave_connection(call);

    error_free(call->refusal);
    if (call->is_admitted)
        set->config->guard.release(set->config->guard.context, call);
    if (call->http2)
        http2_unref(call->http2);
    if (call->counted_in)
        SUBTRACT(*call->counted_in, call->counted_bytes);
    wire_free(call->request);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->metadata);
    if (call->grpc)
        grpc_call_unref(call->grpc);
    free(call);
    call_set_request_more(set);

    /* This comes last, since the server may be freed once the count is 0. */
    uv_mutex_lock(&set->lock);
    SUBTRACT(set->count, 1);
    if (set->count == 0)
        uv_cond_broadcast(&set->changed);
    uv_mutex_unlock(&set->lock);
}

/* ---- Batches ---- */

static void note_waiting(struct rpc_call *call)
{
    call->waiting_since = max_u64(call->set->config->clock(), 1);
}

/* A call may wait for its peer to cancel, and a watch for its reader, for as long as they like. */
static bool has_time_limit(const struct rpc_call *call, const struct tag *tag)
{
    if (tag == &call->closed)
        return false;
    return tag != &call->sent || call->method->kind != RPC_WATCH;
}

static void start_batch(struct rpc_call *call, const grpc_op *ops, size_t count, struct tag *tag)
{
    /* One reference is the batch's. The other outlasts the start, which the event can overtake. */
    call->references += 2;
    if (has_time_limit(call, tag))
        note_waiting(call);
    TAG_GIVEN(tag);
    if (grpc_call_start_batch(call->grpc, ops, count, tag, NULL) != GRPC_CALL_OK)
        abort(); /* Only a handler that breaks the rules of server.h gets here. */
    call_unref(call);
}

static void on_closed(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, closed);
    if (call->was_cancelled || !succeeded)
        call->is_cancelled = true;
    call_unref(call);
}

static grpc_op close_op(struct rpc_call *call)
{
    return (grpc_op){.op = GRPC_OP_RECV_CLOSE_ON_SERVER,
                     .data.recv_close_on_server = {&call->was_cancelled}};
}

/* It is how a cancel is noticed. A call that is answered at once is spared this batch. */
static void await_close(struct rpc_call *call)
{
    if (!atomic_exchange(&call->awaits_close, true))
        start_batch(call, (grpc_op[]){close_op(call)}, 1, &call->closed);
}

/* ---- Cutting a call off ---- */

static void deliver(struct rpc_call *call, struct rpc_buffer message)
{
    if (atomic_exchange(&call->awaits_message, false))
        call->on_message(call->state, message);
    else
        rpc_buffer_clear(&message);
}

/* gRPC ends a receive only when the call ends, so this tells the handler without waiting for it. */
static void on_interrupted(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, interrupted);
    (void)succeeded;
    deliver(call, (struct rpc_buffer){0});
    call_unref(call);
}

/* False if the call is being freed, and has yet to leave the list in which it was found. */
static bool try_to_ref(struct rpc_call *call)
{
    unsigned references = call->references;
    while (references > 0)
        if (atomic_compare_exchange_weak(&call->references, &references, references + 1))
            return true;
    return false;
}

/* An empty batch is done at once. Unlike start_batch this never frees the call, so it may be used
 * under the lock of a list that the call is in. */
static void interrupt(struct rpc_call *call)
{
    if (!try_to_ref(call))
        return;
    TAG_GIVEN(&call->interrupted);
    grpc_call_start_batch(call->grpc, NULL, 0, &call->interrupted, NULL);
}

/* gRPC's cancel would be quicker, but carries no reason, and would reach the peer while the handler
 * still writes. */
void call_cut_off(struct rpc_call *call, gpupool_error *error)
{
    const struct rpc_server_config *config = call->set->config;
    gpupool_error *earlier_refusal = NULL;
    if (!error || !atomic_compare_exchange_strong(&call->refusal, &earlier_refusal, error)) {
        error_free(error);
        return;
    }
    config->guard.note_error(config->guard.context, call, error);
    call->is_cancelled = true;
    note_waiting(call);
    interrupt(call);
}

void rpc_call_cancel(struct rpc_call *call)
{
    grpc_call_cancel_with_status(call->grpc, GRPC_STATUS_CANCELLED, "the call was cancelled", NULL);
    call_cut_off(call, error_new(STATUS_CANCELLED, "the call was cancelled"));
}

gpupool_error *call_too_large(size_t message_bytes)
{
    return error_new(STATUS_LIMIT_EXCEEDED, "a message has %zu bytes, and the limit is %" PRIu64,
                     message_bytes, MAX_MESSAGE_BYTES);
}

/* ---- Messages ---- */

static void on_received(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, received);
    struct rpc_buffer message = call->incoming;
    call->incoming = (struct rpc_buffer){0};
    call->waiting_since = 0;
    size_t size = rpc_buffer_size(message);
    if (size > MAX_MESSAGE_BYTES)
        call_cut_off(call, call_too_large(size));
    if (!succeeded || call->refusal)
        rpc_buffer_clear(&message);
    deliver(call, message);
    call_unref(call);
}

void rpc_call_receive(struct rpc_call *call,
                      void (*on_message)(void *state, struct rpc_buffer message), void *state)
{
    INVARIANT(!call->is_finished && !call->awaits_message);
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&call->incoming.bytes}};
    call->on_message = on_message;
    call->state = state;
    /* From here on another thread may interrupt the handler, which may then finish. */
    call->references++;
    call->awaits_message = true;
    if (call->refusal)
        interrupt(call);
    else
        start_batch(call, &op, 1, &call->received);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    call_unref(call);
}

/* The first batch that sends anything, a bare status too, must carry the initial metadata. */
static size_t add_send_ops(struct rpc_call *call, struct rpc_buffer message, grpc_op *ops)
{
    INVARIANT(!call->is_finished && !call->outgoing.bytes);
    size_t count = 0;
    if (!call->has_sent_metadata)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_INITIAL_METADATA};
    call->has_sent_metadata = true;
    call->outgoing = message;
    if (message.bytes)
        ops[count++] = (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message = {message.bytes}};
    return count;
}

static void on_message_sent(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, sent);
    rpc_buffer_clear(&call->outgoing);
    call->waiting_since = 0;
    call->on_sent(call->state, succeeded && !call->refusal);
    call_unref(call);
}

void rpc_call_send(struct rpc_call *call, struct rpc_buffer message,
                   void (*on_sent)(void *state, bool is_sent), void *state)
{
    grpc_op ops[2];
    call->on_sent = on_sent;
    call->state = state;
    if (call->refusal)
        rpc_buffer_clear(&message);
    start_batch(call, ops, add_send_ops(call, message, ops), &call->sent);
}

/* ---- Finishing ---- */

static void on_finished(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, finished);
    (void)succeeded;
    rpc_buffer_clear(&call->outgoing);
    grpc_slice_unref(call->trailer.value);
    call->waiting_since = 0;
    call_unref(call);
}

/* Tells the observer and the guard how a call of a known method has ended. */
static void report_result(const struct rpc_call *call, const gpupool_error *error,
                          const gpupool_error *refusal)
{
    const struct rpc_server_config *config = call->set->config;
    enum status status = error ? error->status : STATUS_OK;
    if (call->is_cancelled)
        status = refusal ? refusal->status : STATUS_CANCELLED;
    config->observe(config->context, (size_t)(call->method - config->methods), status,
                    monotonic_ns() - call->arrived_at);
    if (error && !call->is_cancelled)
        config->guard.note_error(config->guard.context, call, error);
}

static void send_status(struct rpc_call *call, const gpupool_error *error, struct rpc_buffer last)
{
    grpc_op ops[4];
    size_t count = add_send_ops(call, last, ops);
    call->is_finished = true;
    if (!atomic_exchange(&call->awaits_close, true))
        ops[count++] = close_op(call);

    grpc_slice text = grpc_empty_slice();
    grpc_op status = {.op = GRPC_OP_SEND_STATUS_FROM_SERVER,
                      .data.send_status_from_server = {.trailing_metadata = &call->trailer,
                                                       .status = GRPC_STATUS_OK,
                                                       .status_details = &text}};
    call->trailer.value = grpc_empty_slice();
    if (error) {
        text = grpc_slice_from_copied_string(error->message);
        call->trailer = status_pack_trailer(error);
        status.data.send_status_from_server.status = status_to_grpc(error->status);
        status.data.send_status_from_server.trailing_metadata_count = 1;
    }
    ops[count++] = status;
    start_batch(call, ops, count, &call->finished);
    grpc_slice_unref(text);
}

void rpc_call_finish(struct rpc_call *call, gpupool_error *error, struct rpc_buffer last)
{
    const gpupool_error *refusal = call->refusal;
    if (call->method)
        report_result(call, error, refusal);
    if (error)
        rpc_buffer_clear(&last);
    if (call->on_finish)
        call->on_finish(call->finish_state, error, last);
    if (refusal)
        rpc_buffer_clear(&last);
    send_status(call, refusal ? refusal : error, last);
    error_free(error);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    call_unref(call);
}

/* ---- Beginning ---- */

static void on_request(void *state, struct rpc_buffer message)
{
    struct rpc_call *call = state;
    gpupool_error *error = rpc_buffer_unpack(&message, call->method->request_type, &call->request);
    rpc_buffer_clear(&message);
    if (!error && call->refusal)
        error = error_new(STATUS_CANCELLED, "the call was cancelled");
    if (error)
        rpc_call_reply(call, error, NULL);
    else
        call->method->handle(call, call->request);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): the receive's reference outlasts this. */
    await_close(call);
}

void call_review(struct rpc_call *call)
{
    INVARIANT(call->is_admitted);
    const struct rpc_guard *guard = &call->set->config->guard;
    call_cut_off(call, guard->review(guard->context, call));
}

/* Makes the connection the tenant's of an admitted call, unless that tenant has too many. */
static gpupool_error *join_connection(struct rpc_call *call)
{
    struct connection_table *table = call->set->connections->table;
    struct connection *connection = call->http2->connection;
    uv_mutex_lock(&table->lock);
    gpupool_error *error = connection_table_assign(table, connection, call->pass.holder);
    /* A health probe is answered even if its connection must stay a stranger. */
    if (error && strcmp(call->method->path, HEALTH_CHECK_PATH) == 0) {
        error_free(error);
        error = NULL;
    }
    if (error) {
        call->set->config->connections->refused++;
    } else {
        LIST_INSERT_HEAD(&call->http2->calls, call, in_connection);
        connection->call_count++;
        call->is_in_connection = true;
    }
    uv_mutex_unlock(&table->lock);
    http2_note_call_begun(call->http2);
    return error;
}

static const struct rpc_method *find_method(const struct rpc_server_config *config, grpc_slice path)
{
    for (size_t i = 0; i < config->method_count; i++)
        if (grpc_slice_str_cmp(path, config->methods[i].path) == 0)
            return &config->methods[i];
    return NULL;
}

static gpupool_error *admit(struct rpc_call *call)
{
    struct call_set *set = call->set;
    const struct rpc_server_config *config = set->config;
    call->http2 = http2_find(set->connections, call->grpc, &call->metadata, &call->stream_id);
    if (!call->http2)
        return error_new(STATUS_UNAVAILABLE, "the call's connection is closed");
    call->method = find_method(config, call->details.method);
    if (!call->method)
        return error_new(STATUS_UNSUPPORTED, "gpupoold " PROJECT_VERSION " does not have this RPC");

    uint64_t review_count = set->review_count;
    TRY(config->guard.admit(config->guard.context, call, &call->pass));
    call->is_admitted = true;
    /* A review that began meanwhile may have passed this call by. */
    if (set->review_count != review_count)
        call_review(call);
    return join_connection(call);
}

/* Refuses the call, or gives it to its handler. */
static void begin(struct rpc_call *call)
{
    gpupool_error *error = admit(call);
    if (!error && call->set->config->begin)
        error = call->set->config->begin(call);
    if (error) {
        rpc_call_reply(call, error, NULL);
        return;
    }
    if (call->method->kind != RPC_UNARY)
        await_close(call);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    if (call->method->request_type)
        rpc_call_receive(call, on_request, call);
    else
        call->method->handle(call, NULL);
}

static void on_accepted(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, accepted);
    SUBTRACT(call->set->requested_count, 1);
    if (!succeeded) {
        call_unref(call);
        return;
    }
    call->arrived_at = monotonic_ns();
    /* As a rule the end of a call does this, since no client waits for it then. */
    if (call->set->requested_count < REQUESTED_CALLS / 2)
        call_set_request_more(call->set);
    begin(call);
}

/* It has the handler's reference. NULL without memory. */
static struct rpc_call *call_new(struct call_set *set)
{
    struct rpc_call *call = malloc(sizeof *call);
    if (!call)
        return NULL;
    *call = (struct rpc_call){
        .set = set,
        .references = 1,
        .accepted = {on_accepted},
        .closed = {on_closed},
        .received = {on_received},
        .sent = {on_message_sent},
        .finished = {on_finished},
        .interrupted = {on_interrupted},
    };
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->metadata);
    return call;
}

void call_set_request_more(struct call_set *set)
{
    uv_mutex_lock(&set->lock);
    while (!set->is_stopping && set->requested_count < REQUESTED_CALLS) {
        struct rpc_call *call = call_new(set);
        if (!call)
            break;
        LIST_INSERT_HEAD(&set->calls, call, in_set);
        set->count++;
        set->requested_count++;
        TAG_GIVEN(&call->accepted);
        grpc_server_request_call(set->grpc, &call->grpc, &call->details, &call->metadata,
                                 set->queue, set->queue, &call->accepted);
    }
    uv_mutex_unlock(&set->lock);
}
