/* The one table of the daemon's operations: who may call each, and what shape its calls have. */
#pragma once

#include <stdbool.h>

#include "common/rpc_list.h"

#define OPERATION_MEMBER(service, Rpc, rpc, permission, shape) OPERATION_##rpc,

enum operation {
    RPC_LIST(OPERATION_MEMBER)
    /* These are standard services, which the package does not define and the metrics leave out. */
    OPERATION_reflect,
    OPERATION_check_health,
    OPERATION_watch_health,
    OPERATION_COUNT,
    OWN_OPERATION_COUNT = OPERATION_reflect,
};

/* A role may also call whatever the roles below it may. */
enum permission {
    ALLOWS_NOBODY, /* So an operation that lacks a permission is denied. */
    ALLOWS_ANYONE, /* Even a caller without an identity. */
    ALLOWS_OBSERVER,
    ALLOWS_USER,
    ALLOWS_MAPPER, /* A user whose tenant may map memory. */
    ALLOWS_ADMIN,
};

/* A call of any shape but the first counts against its tenant's MAX_STREAMS. */
enum call_shape {
    SHAPE_UNARY,  /* One request and one reply. */
    SHAPE_STREAM, /* One request, and then the call may last for long or send many messages. */
    SHAPE_UPLOAD, /* The caller sends any number of messages. */
    SHAPE_WATCH,  /* A stream with no end, whose reader may take as long as it likes. */
};

struct operation_entry {
    const char *name; /* In errors, the log and the metrics. */
    enum permission permission;
    enum call_shape shape;
};

extern const struct operation_entry operations[OPERATION_COUNT];
