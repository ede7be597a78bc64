#include "client/dra/kubelet.h"

#include <errno.h>

#include "client/dra/counters.h"
#include "common/limits.h"

#define REGISTRATION "/pluginregistration.Registration/"
#define PLUGIN "/k8s.io.kubelet.pkg.apis.dra.v1.DRAPlugin/"

#define STOP_GRACE (2 * SECOND)
#define BUFFER_ROOM (64 * MIB)
enum { DESCRIPTOR_ROOM = 512 };

static void handle_get_info(struct rpc_call *call, const void *request)
{
    (void)request;
    const struct kubelet *kubelet = rpc_call_context(call);
    Kubelet__Info info = KUBELET__INFO__INIT;
    info.type = "DRAPlugin";
    info.name = (char *)kubelet->options->driver_name;
    info.endpoint = (char *)kubelet->options->service_socket.path;
    info.versions = (char *[]){"v1.DRAPlugin"};
    info.n_versions = 1;
    rpc_call_reply(call, NULL, &info);
}

static void handle_registration(struct rpc_call *call, const void *request)
{
    const Kubelet__Registration *status = request;
    const struct kubelet *kubelet = rpc_call_context(call);
    dra_counters.registered = status->is_registered != 0;
    /* Unlike a line, an event never waits for the log. */
    if (status->is_registered)
        log_event("registered", NULL, 0);
    else
        log_event("registration_refused", &(struct log_field){"error", status->error, 0}, 1);
    /* A kubelet that has just started has deleted the slices. */
    slices_check_soon(kubelet->slices);
    rpc_call_reply(call, NULL, &(Kubelet__Empty)KUBELET__EMPTY__INIT);
}

static void handle_prepare(struct rpc_call *call, const void *request)
{
    const struct kubelet *kubelet = rpc_call_context(call);
    kubelet_calls_prepare(kubelet->calls, call, request);
}

static void handle_unprepare(struct rpc_call *call, const void *request)
{
    const struct kubelet *kubelet = rpc_call_context(call);
    kubelet_calls_unprepare(kubelet->calls, call, request);
}

static const struct rpc_method methods[] = {
    {REGISTRATION "GetInfo", &kubelet__empty__descriptor, handle_get_info, RPC_UNARY},
    {REGISTRATION "NotifyRegistrationStatus", &kubelet__registration__descriptor,
     handle_registration, RPC_UNARY},
    {PLUGIN "NodePrepareResources", &kubelet__claims__descriptor, handle_prepare, RPC_UNARY},
    {PLUGIN "NodeUnprepareResources", &kubelet__claims__descriptor, handle_unprepare, RPC_UNARY},
};

/* ---- The server's hooks. Only the sockets' owner can connect, so everyone is let in. ---- */

static gpupool_error *admit(void *context, const struct rpc_call *call, struct rpc_pass *out)
{
    (void)call;
    *out = (struct rpc_pass){.holder = context};
    return NULL;
}

static gpupool_error *review(void *context, const struct rpc_call *call)
{
    (void)context, (void)call;
    return NULL;
}

static void release(void *context, const struct rpc_call *call)
{
    (void)context, (void)call;
}

static void note_error(void *context, const struct rpc_call *call, const gpupool_error *error)
{
    (void)context, (void)call;
    log_event("call_refused", &(struct log_field){"error", error->message, 0}, 1);
}

static void observe(void *context, size_t method_index, enum status status, uint64_t elapsed)
{
    (void)context, (void)method_index, (void)status, (void)elapsed;
}

static int refuse_direct(void *context, struct connection_table *table,
                         struct connection *connection)
{
    (void)context, (void)table, (void)connection;
    return EPROTONOSUPPORT;
}

static void report_connection(const char *event, const char *reason, const char *peer)
{
    (void)peer;
    log_event(event, &(struct log_field){"reason", reason, 0}, 1);
}

static void report_grpc(const char *message)
{
    log_event("grpc_error", &(struct log_field){"message", message, 0}, 1);
}

/* ---- Starting and stopping ---- */

gpupool_error *kubelet_open(struct kubelet *kubelet, const struct options *options)
{
    kubelet->options = options;
    kubelet->place = socket_place_of(&options->service_socket, NO_GROUP);
    kubelet->service = socket_file_of(options->service_socket.path, SOCK_STREAM, 0600);
    kubelet->registration = socket_file_of(options->registration_socket.path, SOCK_STREAM, 0600);
    rpc_divert_log(report_grpc);
    return socket_place_take(&kubelet->place);
}

/* The kubelet calls as soon as it sees the second. */
static gpupool_error *make_sockets(struct kubelet *kubelet)
{
    TRY(socket_place_take(&kubelet->place));
    TRY(socket_file_make(&kubelet->service, &kubelet->place));
    return socket_file_make(&kubelet->registration, &kubelet->place);
}

gpupool_error *kubelet_start(struct kubelet *kubelet, struct node *node, struct slices *slices,
                             struct survey *survey)
{
    struct rpc_server_config config = {.methods = methods,
                                       .method_count = COUNT_OF(methods),
                                       .context = kubelet,
                                       .clock = monotonic_ns,
                                       .observe = observe,
                                       .guard = {kubelet, admit, review, release, note_error},
                                       .direct = {.serve = refuse_direct},
                                       .connections = &kubelet->connections,
                                       .report_connection = report_connection};
    kubelet->slices = slices;
    TRY(kubelet_calls_start(node, survey, &kubelet->calls));
    TRY(rpc_server_new(&config, &kubelet->server));
    rpc_server_set_room(kubelet->server, DESCRIPTOR_ROOM, BUFFER_ROOM);
    TRY(make_sockets(kubelet));
    rpc_server_listen(kubelet->server, kubelet->service.fd);
    rpc_server_listen(kubelet->server, kubelet->registration.fd);
    return rpc_server_start(kubelet->server);
}

gpupool_error *kubelet_tend(struct kubelet *kubelet)
{
    rpc_server_tend(kubelet->server, STALL_LIMIT);
    return make_sockets(kubelet);
}

void kubelet_stop(struct kubelet *kubelet)
{
    if (kubelet->server)
        (void)rpc_server_stop(kubelet->server, STOP_GRACE);
    socket_file_close(&kubelet->registration);
    socket_file_close(&kubelet->service);
}
