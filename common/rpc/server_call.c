/* One call on the server, from its admission to its status. */
#include <stdlib.h>

#include "common/rpc/server_parts.h"

void call_unref(struct rpc_call *call)
{
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    if (--call->references)
        return;
    struct rpc_server *server = call->server;
    uv_mutex_lock(&server->lock);
    LIST_REMOVE(call, in_server);
    uv_mutex_unlock(&server->lock);

    if (call->is_admitted)
        server->config.guard.release(server->config.guard.context, call);
    if (call->counted_in)
        *call->counted_in -= call->counted_bytes;
    wire_free(call->request);
    grpc_call_details_destroy(&call->details);
    grpc_metadata_array_destroy(&call->metadata);
    if (call->grpc)
        grpc_call_unref(call->grpc);
    free(call);
    server_await_calls(server);

    uv_mutex_lock(&server->lock);
    if (--server->call_count == 0)
        uv_cond_broadcast(&server->changed);
    uv_mutex_unlock(&server->lock);
}

static void start_batch(struct rpc_call *call, const grpc_op *ops, size_t count, struct tag *tag)
{
    /* One reference is the batch's. The other outlasts the start, which the event can overtake. */
    call->references += 2;
    if (tag != &call->closed && !(tag == &call->sent && call->method->kind == RPC_WATCH))
        call->waiting_since = max_u64(call->server->config.clock(), 1);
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

bool rpc_call_is_cancelled(const struct rpc_call *call)
{
    return call->is_cancelled;
}

void rpc_call_drop_request(struct rpc_call *call)
{
    wire_free(call->request);
    call->request = NULL;
}

uint64_t rpc_call_count_request(struct rpc_call *call, _Atomic uint64_t *total)
{
    call->counted_in = total;
    call->counted_bytes = wire_footprint(call->request);
    return atomic_fetch_add(total, call->counted_bytes) + call->counted_bytes;
}

void *rpc_call_context(const struct rpc_call *call)
{
    return call->server->config.context;
}

/* Takes the error. With NULL it does nothing. */
static void cut_off(struct rpc_call *call, gpupool_error *error)
{
    const struct rpc_guard *guard = &call->server->config.guard;
    if (error && !atomic_exchange(&call->is_cut_off, true)) {
        guard->note_error(guard->context, call, error);
        /* First, so that the peer gets this status and not the handler's. */
        grpc_call_cancel_with_status(call->grpc, core_code_of(error->status), error->message, NULL);
        call->is_cancelled = true;
    }
    error_free(error);
}

static void on_received(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, received);
    struct rpc_buffer message = call->incoming;
    call->incoming = (struct rpc_buffer){0};
    call->waiting_since = 0;
    size_t size = message.bytes ? grpc_byte_buffer_length(message.bytes) : 0;
    if (size > MAX_MESSAGE_BYTES)
        cut_off(call, error_new(STATUS_LIMIT_EXCEEDED,
                                "a message has %zu bytes, and the limit is %" PRIu64, size,
                                MAX_MESSAGE_BYTES));
    if (!succeeded || size > MAX_MESSAGE_BYTES)
        rpc_buffer_clear(&message);
    call->on_message(call->state, message);
    call_unref(call);
}

void rpc_call_receive(struct rpc_call *call,
                      void (*on_message)(void *state, struct rpc_buffer message), void *state)
{
    grpc_op op = {.op = GRPC_OP_RECV_MESSAGE, .data.recv_message = {&call->incoming.bytes}};
    call->on_message = on_message;
    call->state = state;
    start_batch(call, &op, 1, &call->received);
}

/* The first batch that sends anything, a bare status too, must carry the initial metadata. */
static size_t add_send_ops(struct rpc_call *call, struct rpc_buffer message, grpc_op *ops)
{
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
    call->on_sent(call->state, succeeded);
    call_unref(call);
}

void rpc_call_send(struct rpc_call *call, struct rpc_buffer message,
                   void (*on_sent)(void *state, bool is_sent), void *state)
{
    grpc_op ops[2];
    call->on_sent = on_sent;
    call->state = state;
    start_batch(call, ops, add_send_ops(call, message, ops), &call->sent);
}

static void on_finished(struct tag *tag, bool succeeded)
{
    struct rpc_call *call = CONTAINER_OF(tag, struct rpc_call, finished);
    (void)succeeded;
    rpc_buffer_clear(&call->outgoing);
    grpc_slice_unref(call->trailer.value);
    call->waiting_since = 0;
    call_unref(call);
}

void rpc_call_finish(struct rpc_call *call, gpupool_error *error, struct rpc_buffer last)
{
    const struct rpc_server_config *config = &call->server->config;
    enum status status = call->is_cancelled ? STATUS_CANCELLED : error ? error->status : STATUS_OK;
    if (call->method)
        config->observe(config->context, (size_t)(call->method - config->methods), status,
                        monotonic_ns() - call->arrived_at);
    if (error && call->method && !call->is_cancelled)
        config->guard.note_error(config->guard.context, call, error);
    if (error)
        rpc_buffer_clear(&last);
    grpc_op ops[4];
    size_t count = add_send_ops(call, last, ops);
    if (!atomic_exchange(&call->awaits_close, true))
        ops[count++] = close_op(call);
    grpc_slice text = grpc_slice_from_copied_string(error ? error->message : "");
    call->trailer = error ? core_pack_details(error) : (grpc_metadata){.value = grpc_empty_slice()};
    ops[count++] = (grpc_op){
        .op = GRPC_OP_SEND_STATUS_FROM_SERVER,
        .data.send_status_from_server = {.trailing_metadata_count = error != NULL,
                                         .trailing_metadata = &call->trailer,
                                         .status = core_code_of(error ? error->status : STATUS_OK),
                                         .status_details = &text},
    };
    start_batch(call, ops, count, &call->finished);
    grpc_slice_unref(text);
    error_free(error);
    /* NOLINTNEXTLINE(clang-analyzer-unix.Malloc): it cannot count references. */
    call_unref(call);
}

static void on_request(void *state, struct rpc_buffer message)
{
    struct rpc_call *call = state;
    gpupool_error *error = rpc_buffer_unpack(&message, call->method->request_type, &call->request);
    rpc_buffer_clear(&message);
    if (!error && call->is_cut_off)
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
    const struct rpc_guard *guard = &call->server->config.guard;
    cut_off(call, guard->review(guard->context, call));
}

static gpupool_error *admit(struct rpc_call *call)
{
    struct rpc_server *server = call->server;
    for (size_t i = 0; i < server->config.method_count && !call->method; i++)
        if (grpc_slice_str_cmp(call->details.method, server->config.methods[i].path) == 0)
            call->method = &server->config.methods[i];
    if (!call->method)
        return error_new(STATUS_UNSUPPORTED, "gpupoold " PROJECT_VERSION " does not have this RPC");

    uint64_t review_count = server->review_count;
    TRY(server->config.guard.admit(server->config.guard.context, call, &call->pass));
    call->is_admitted = true;
    /* A review that began meanwhile may have passed this call by. */
    if (server->review_count != review_count)
        call_review(call);
    return NULL;
}

void call_begin(struct rpc_call *call)
{
    gpupool_error *error = admit(call);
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

struct rpc_call *call_new(struct rpc_server *server)
{
    struct rpc_call *call = malloc(sizeof *call);
    if (!call)
        return NULL;
    *call = (struct rpc_call){
        .server = server,
        .references = 1,
        .closed = {on_closed},
        .received = {on_received},
        .sent = {on_message_sent},
        .finished = {on_finished},
    };
    grpc_call_details_init(&call->details);
    grpc_metadata_array_init(&call->metadata);
    return call;
}

const struct rpc_method *rpc_call_method(const struct rpc_call *call)
{
    return call->method;
}

struct rpc_pass rpc_call_pass(const struct rpc_call *call)
{
    return call->pass;
}

struct rpc_text rpc_call_header(const struct rpc_call *call, const char *key)
{
    for (size_t i = 0; i < call->metadata.count; i++) {
        const grpc_metadata *header = &call->metadata.metadata[i];
        if (grpc_slice_str_cmp(header->key, key) == 0)
            return (struct rpc_text){(const char *)GRPC_SLICE_START_PTR(header->value),
                                     GRPC_SLICE_LENGTH(header->value)};
    }
    return (struct rpc_text){0};
}

void rpc_call_peer(const struct rpc_call *call, char out[ADDRESS_BYTES])
{
    /* gRPC gives a URI: ipv4:10.0.0.1:5000, ipv6:%5B::1%5D:5000 or unix:PATH. */
    char *uri = grpc_call_get_peer(call->grpc);
    const char *at = strncmp(uri, "ipv", 3) == 0 ? uri + strlen("ipv4:") : "unix";
    size_t length = 0;
    while (*at && length < ADDRESS_BYTES - 1) {
        bool is_bracket = strncmp(at, "%5B", 3) == 0 || strncmp(at, "%5D", 3) == 0;
        out[length++] = (char)(!is_bracket ? *at : at[2] == 'B' ? '[' : ']');
        at += is_bracket ? 3 : 1;
    }
    out[length] = '\0';
    gpr_free(uri);
}
