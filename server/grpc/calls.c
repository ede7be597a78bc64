#include "server/grpc/calls.h"

#include "common/units.h"
#include "server/base/clock.h"
#include "server/handlers/security.h"
#include "server/node/admission.h"
#include "server/node/node.h"
#include "server/node/sessions.h"

/* ---- The transport ---- */

static struct peer_text read_authorization(const void *call)
{
    struct rpc_text header = rpc_call_header(call, "authorization");
    return (struct peer_text){header.bytes, header.size};
}

static enum security read_security(const void *call, struct certificate_visitor visitor)
{
    return decode_security(rpc_call_security(call, pass_name_on, &visitor));
}

static void describe_peer(const void *call, char out[ADDRESS_BYTES])
{
    rpc_call_peer(call, out);
}

static bool is_cancelled(const void *call)
{
    return rpc_call_is_cancelled(call);
}

static void cancel(void *call)
{
    rpc_call_cancel(call);
}

static void drop_request(void *call)
{
    rpc_call_drop_request(call);
}

static uint64_t count_request(void *call, _Atomic uint64_t *total)
{
    return rpc_call_count_request(call, total);
}

static void finish(void *call, gpupool_error *error, struct reply *reply)
{
    struct rpc_buffer message = {0};
    if (!error && reply)
        message = rpc_buffer_copy(reply->bytes, reply->size);
    rpc_call_finish(call, error, message);
}

static const struct transport transport = {
    .evidence = {.authorization = read_authorization, .security = read_security},
    .describe_peer = describe_peer,
    .is_cancelled = is_cancelled,
    .cancel = cancel,
    .drop_request = drop_request,
    .count_request = count_request,
    .finish = finish,
};

/* ---- Admission ---- */

static enum operation operation_at(size_t method_index)
{
    if (method_index >= OPERATION_COUNT)
        return OPERATION_reflect;
    return (enum operation)method_index;
}

/* It has no origin and no request. */
static struct caller bare_caller(const struct rpc_call *call)
{
    const struct call_context *context = rpc_call_context(call);
    struct rpc_pass pass = rpc_call_pass(call);
    return (struct caller){
        .node = context->node,
        .operation = operation_at((size_t)(rpc_call_method(call) - context->methods)),
        .tenant = pass.holder,
        .role = (enum role)pass.notes[0],
        .guest = {pass.notes[1], pass.notes[2]},
        .transport = &transport,
        .call = (void *)call,
    };
}

static gpupool_error *admit(void *context, const struct rpc_call *call, struct rpc_pass *out)
{
    (void)context;
    struct caller caller = bare_caller(call);
    gpupool_error *error = admission_begin(&caller);
    *out = (struct rpc_pass){caller.tenant, {caller.role, caller.guest.id, caller.guest.devices}};
    return error;
}

static gpupool_error *review(void *context, const struct rpc_call *call)
{
    (void)context;
    struct caller caller = bare_caller(call);
    return admission_review(&caller);
}

static void release(void *context, const struct rpc_call *call)
{
    (void)context;
    struct caller caller = bare_caller(call);
    admission_end(&caller);
}

static void note_error(void *context, const struct rpc_call *call, const gpupool_error *error)
{
    (void)context;
    struct caller caller = bare_caller(call);
    admission_note_error(&caller, error);
}

static void count_call(void *context, size_t method_index, enum status status, uint64_t elapsed)
{
    struct node *node = ((struct call_context *)context)->node;
    call_counters_add(&node->call_counters[operation_at(method_index)], status, elapsed);
}

/* ---- Sessions ---- */

static void *share_reply(void *handle)
{
    return rpc_buffer_share((struct rpc_buffer){.bytes = handle}).bytes;
}

/* Reading changes a buffer, so it reads a share of its own. */
static gpupool_error *read_reply(void *handle, void *target)
{
    struct rpc_buffer own = {.bytes = share_reply(handle)};
    struct iov_reader bytes = {0};
    gpupool_error *error = rpc_buffer_read(&own, &bytes);
    if (!error)
        iov_reader_read(&bytes, target, bytes.left_bytes);
    rpc_buffer_clear(&own);
    return error;
}

static void release_reply(void *handle)
{
    rpc_buffer_clear(&(struct rpc_buffer){.bytes = handle});
}

static void end_session_call(void *session, const gpupool_error *error, struct rpc_buffer reply)
{
    static const struct kept_reply_ops ops = {share_reply, read_reply, release_reply};
    struct kept_reply kept = {0};
    if (!error && reply.bytes)
        kept = (struct kept_reply){&ops, share_reply(reply.bytes), rpc_buffer_size(reply)};
    else if (!error)
        kept = (struct kept_reply){&ops, rpc_buffer_copy(NULL, 0).bytes, 0};
    session_end_call(session, kept);
}

static bool parse_session_header(struct rpc_text header, struct origin *out)
{
    char text[SESSION_HEADER_BYTES] = "";
    if (header.size >= sizeof text)
        return false;
    memcpy(text, header.bytes, header.size);
    char *dot = strchr(text, '.');
    if (!dot || strlen(text) != header.size)
        return false;
    *dot = '\0';
    return parse_u64(text, &out->session_id) && parse_u64(dot + 1, &out->epoch);
}

/* Lets a call into the session that its header names, if it names one. */
static gpupool_error *begin_session_call(struct rpc_call *call)
{
    struct rpc_text header = rpc_call_header(call, SESSION_HEADER);
    if (!header.bytes)
        return NULL;
    struct caller caller = bare_caller(call);
    struct session *session = NULL;
    TRY(session_check_caller(&caller));
    if (!parse_session_header(header, &caller.origin))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the header " SESSION_HEADER " must be ID.EPOCH, two decimal numbers");
    TRY(session_begin_call(&caller, &session));
    rpc_call_on_finish(call, end_session_call, session);
    return NULL;
}

struct caller caller_of(struct rpc_call *call, const void *request)
{
    struct caller caller = bare_caller(call);
    struct rpc_text header = rpc_call_header(call, SESSION_HEADER);
    if (header.bytes) {
        bool was_checked = parse_session_header(header, &caller.origin);
        INVARIANT(was_checked);
    }
    caller.is_part = rpc_call_header(call, PART_HEADER).bytes != NULL;
    if (request)
        caller.request_bytes = wire_footprint(request);
    return caller;
}

void calls_configure(struct call_context *context, struct rpc_server_config *config)
{
    config->context = context;
    config->clock = lease_clock_now;
    config->guard = (struct rpc_guard){
        .admit = admit, .review = review, .release = release, .note_error = note_error};
    config->begin = begin_session_call;
    config->observe = count_call;
}
