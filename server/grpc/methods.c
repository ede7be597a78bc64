#include "server/grpc/methods.h"

#include "server/grpc/standard_services.h"
#include "server/handlers/handlers.h"

#define REFLECTION_PATH(version) \
    "/grpc.reflection." version ".ServerReflection/ServerReflectionInfo"
#define HEALTH_REQUEST (&grpc__health__v1__health_check_request__descriptor)

static void handle_own_rpc(struct rpc_call *call, const void *request)
{
#define HANDLER_ENTRY(service, Rpc, rpc, ...) [OPERATION_##rpc] = handle_##rpc,
    static handler *const handlers[OWN_OPERATION_COUNT] = {RPC_LIST(HANDLER_ENTRY)};
    struct caller caller = caller_of(call, request);
    handlers[caller.operation](&caller, request);
}

#define METHOD(service, Rpc, rpc, permission, shape) \
    [OPERATION_##rpc] = {path_##rpc, PB_TYPE(rpc##_request), .handle = handle_own_rpc},

/* Their kinds follow from the table of operations. */
static const struct rpc_method methods[OPERATION_COUNT] = {
    [OPERATION_reflect] = {REFLECTION_PATH("v1"), NULL, .handle = handle_reflect},
    [OPERATION_check_health] = {HEALTH_CHECK_PATH, HEALTH_REQUEST, .handle = handle_check_health},
    [OPERATION_watch_health] = {HEALTH_WATCH_PATH, HEALTH_REQUEST, .handle = handle_watch_health},
    RPC_LIST(METHOD)};

static struct rpc_method method_of(enum operation operation)
{
    struct rpc_method method = methods[operation];
    switch (operations[operation].shape) {
    case SHAPE_UNARY:
        method.kind = RPC_UNARY;
        break;
    case SHAPE_STREAM:
        method.kind = RPC_STREAM;
        break;
    case SHAPE_UPLOAD:
        method.kind = RPC_STREAM;
        method.request_type = NULL; /* Its handler receives every message itself. */
        break;
    case SHAPE_WATCH:
        method.kind = RPC_WATCH;
        break;
    }
    return method;
}

struct rpc_server_config methods_configure(struct method_table *table, struct node *node)
{
    for (enum operation operation = 0; operation < OPERATION_COUNT; operation++)
        table->methods[operation] = method_of(operation);
    table->methods[OPERATION_COUNT] = method_of(OPERATION_reflect);
    table->methods[OPERATION_COUNT].path = REFLECTION_PATH("v1alpha");
    table->context = (struct call_context){.node = node, .methods = table->methods};

    struct rpc_server_config config = {.methods = table->methods,
                                       .method_count = COUNT_OF(table->methods)};
    calls_configure(&table->context, &config);
    return config;
}
