#include "server/node/operations.h"

#define ENTRY(service, Rpc, rpc, permission, shape) \
    [OPERATION_##rpc] = {#Rpc, ALLOWS_##permission, SHAPE_##shape},

const struct operation_entry operations[OPERATION_COUNT] = {
    [OPERATION_reflect] = {"ServerReflectionInfo", ALLOWS_OBSERVER, SHAPE_UPLOAD},
    [OPERATION_check_health] = {"Check", ALLOWS_ANYONE, SHAPE_UNARY},
    [OPERATION_watch_health] = {"Watch", ALLOWS_ANYONE, SHAPE_WATCH},
    RPC_LIST(ENTRY)};
