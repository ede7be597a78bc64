/* Calls without gRPC. It holds handlers to the rules of server.h, and runs their callbacks on the
 * fuzzer's own thread. */
#include <pthread.h>
#include <stdlib.h>

#include "tests/fuzz/rig.h"

enum { MAX_OPEN_CALLS = 8 };

enum action_kind { ACTION_NONE, ACTION_RECEIVE, ACTION_SEND, ACTION_FINISH };

struct rpc_call {
    struct script script;
    char authorization[32];
    struct rpc_pass pass;
    bool is_admitted;
    _Atomic bool is_cancelled;
    void *request;
    size_t received_count, step_count;
    void (*on_finish)(void *state, const gpupool_error *error, struct rpc_buffer reply);
    void *finish_state;

    /* What the handler has asked for, under the lock. */
    struct action {
        enum action_kind kind;
        struct rpc_buffer message;
        gpupool_error *error;
        void (*on_message)(void *state, struct rpc_buffer message);
        void (*on_sent)(void *state, bool is_sent);
        void *state;
    } action, receive; /* A finish may follow a receive that has not been answered. */
};

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static pthread_cond_t has_action = PTHREAD_COND_INITIALIZER;
static struct rpc_call *open_calls[MAX_OPEN_CALLS];
static size_t open_count;

/* ---- The handlers' side ---- */

static void post(struct rpc_call *call, struct action action)
{
    pthread_mutex_lock(&lock);
    REQUIRE_OF(call->script.method->path, call->action.kind == ACTION_NONE);
    REQUIRE_OF(call->script.method->path,
               call->receive.kind == ACTION_NONE || action.kind == ACTION_FINISH);
    if (action.kind == ACTION_RECEIVE)
        call->receive = action;
    else
        call->action = action;
    pthread_cond_signal(&has_action);
    pthread_mutex_unlock(&lock);
}

void rpc_call_receive(struct rpc_call *call,
                      void (*on_message)(void *state, struct rpc_buffer message), void *state)
{
    post(call, (struct action){ACTION_RECEIVE, .on_message = on_message, .state = state});
}

void rpc_call_send(struct rpc_call *call, struct rpc_buffer message,
                   void (*on_sent)(void *state, bool is_sent), void *state)
{
    post(call, (struct action){ACTION_SEND, message, .on_sent = on_sent, .state = state});
}

void rpc_call_finish(struct rpc_call *call, gpupool_error *error, struct rpc_buffer last)
{
    if (call->on_finish)
        call->on_finish(call->finish_state, error, error ? (struct rpc_buffer){0} : last);
    post(call, (struct action){ACTION_FINISH, last, .error = error});
}

void rpc_call_on_finish(struct rpc_call *call,
                        void (*on_finish)(void *state, const gpupool_error *error,
                                          struct rpc_buffer reply),
                        void *state)
{
    call->on_finish = on_finish;
    call->finish_state = state;
}

void rpc_call_cancel(struct rpc_call *call)
{
    call->is_cancelled = true;
}

void *rpc_call_context(const struct rpc_call *call)
{
    (void)call;
    return rig.server.context;
}

const struct rpc_method *rpc_call_method(const struct rpc_call *call)
{
    return call->script.method;
}

struct rpc_pass rpc_call_pass(const struct rpc_call *call)
{
    return call->pass;
}

struct rpc_text rpc_call_header(const struct rpc_call *call, const char *key)
{
    if (strcmp(key, "authorization") == 0)
        return (struct rpc_text){call->authorization, strlen(call->authorization)};
    if (strcmp(key, SESSION_HEADER) == 0 && call->script.session[0])
        return (struct rpc_text){call->script.session, strlen(call->script.session)};
    return (struct rpc_text){0};
}

void rpc_call_peer(const struct rpc_call *call, char out[ADDRESS_BYTES])
{
    (void)call;
    memcpy(out, "unix", sizeof "unix");
}

enum rpc_security rpc_call_security(const struct rpc_call *call,
                                    void (*visit)(void *state, struct rpc_text name), void *state)
{
    (void)call;
    (void)visit;
    (void)state;
    return RPC_PLAIN;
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

/* The rig has one call at a time. */
uint64_t rpc_call_count_request(struct rpc_call *call, _Atomic uint64_t *total)
{
    return *total + wire_footprint(call->request);
}

/* ---- The caller's side ---- */

static struct action take_action(struct rpc_call *call)
{
    const struct rpc_method *method = call->script.method;
    if (is_rpc(method, path_open_name) || is_rpc(method, path_fence))
        name_waiters_settle(&rig.node.name_waiters);
    /* No other thread has these in hand now, so no action is on its way. */
    bool may_stay_open =
        method->kind == RPC_WATCH || is_rpc(method, path_open_name) || is_rpc(method, path_fence);
    struct timespec deadline = {.tv_sec = time(NULL) + 60};
    pthread_mutex_lock(&lock);
    while (call->action.kind == ACTION_NONE && call->receive.kind == ACTION_NONE && !may_stay_open)
        REQUIRE_OF(method->path, pthread_cond_timedwait(&has_action, &lock, &deadline) == 0);
    struct action *first = call->receive.kind == ACTION_NONE ? &call->action : &call->receive;
    struct action action = *first;
    *first = (struct action){0};
    pthread_mutex_unlock(&lock);
    return action;
}

static struct rpc_buffer next_message(struct rpc_call *call)
{
    struct rpc_buffer message = {0};
    if (!call->is_cancelled && call->received_count < MAX_SCRIPT_MESSAGES) {
        message = call->script.messages[call->received_count];
        call->script.messages[call->received_count++] = (struct rpc_buffer){0};
    }
    return message;
}

static enum status end(struct rpc_call *call, gpupool_error *error)
{
    enum status status = error ? error->status : STATUS_OK;
    if (call->is_cancelled)
        status = STATUS_CANCELLED;
    if (error) {
        REQUIRE_OF(error->message, *error->message && is_utf8(error->message));
        REQUIRE_OF(error->message, error->status > STATUS_UNKNOWN);
        REQUIRE_OF(error->message, error->status != STATUS_INTERNAL);
        rig.server.guard.note_error(rig.server.guard.context, call, error);
    }
    if (call->is_admitted)
        rig.server.guard.release(rig.server.guard.context, call);
    for (size_t i = 0; i < MAX_SCRIPT_MESSAGES; i++)
        rpc_buffer_clear(&call->script.messages[i]);
    error_free(error);
    wire_free(call->request);
    free(call);
    return status;
}

/* False if the call is left open. */
static bool drive(struct rpc_call *call, enum status *out)
{
    for (;;) {
        struct action action = take_action(call);
        if (action.kind == ACTION_NONE)
            return false;
        if (action.kind != ACTION_FINISH && ++call->step_count == call->script.patience)
            call->is_cancelled = true;
        if (action.message.bytes && !action.error && !call->is_cancelled)
            call->script.on_reply(&call->script, &action.message);
        rpc_buffer_clear(&action.message);
        if (action.kind == ACTION_RECEIVE) {
            action.on_message(action.state, next_message(call));
        } else if (action.kind == ACTION_SEND) {
            action.on_sent(action.state, !call->is_cancelled);
        } else {
            *out = end(call, action.error);
            return true;
        }
    }
}

static gpupool_error *admit(struct rpc_call *call)
{
    const ProtobufCMessageDescriptor *type = call->script.method->request_type;
    TRY(rig.server.guard.admit(rig.server.guard.context, call, &call->pass));
    call->is_admitted = true;
    TRY(rig.server.begin(call));
    if (!type)
        return NULL;
    struct rpc_buffer message = next_message(call);
    gpupool_error *error = rpc_buffer_unpack(&message, type, &call->request);
    rpc_buffer_clear(&message);
    call->is_cancelled = ++call->step_count == call->script.patience;
    return error;
}

enum status rig_call(const struct script *script)
{
    if (open_count == MAX_OPEN_CALLS)
        rig_hang_up(0);
    struct rpc_call *call = calloc(1, sizeof *call);
    REQUIRE(call);
    call->script = *script;
    (void)snprintf(call->authorization, sizeof call->authorization, "Bearer %s",
                   name_of(script->who));
    gpupool_error *error = admit(call);
    if (error)
        rpc_call_reply(call, error, NULL);
    else
        script->method->handle(call, call->request);

    enum status status = STATUS_DEADLINE_EXCEEDED;
    if (!drive(call, &status))
        open_calls[open_count++] = call;
    rig_poll_calls();
    return status;
}

void rig_poll_calls(void)
{
    enum status status;
    for (size_t i = open_count; i-- > 0;)
        if (drive(open_calls[i], &status))
            open_calls[i] = open_calls[--open_count];
}

void rig_hang_up(size_t index)
{
    size_t before = open_count;
    if (before == 0)
        return;
    open_calls[index % before]->is_cancelled = true;
    rig_pass_time(0);
    REQUIRE(open_count < before);
}

size_t rig_open_call_count(void)
{
    return open_count;
}

const struct rpc_method *rig_method(const char *path)
{
    const struct rpc_method *method = rig.server.methods;
    while (strcmp(method->path, path) != 0)
        method++;
    return method;
}
