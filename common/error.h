/* Errors: a status for programs and a message for people. NULL is success. */
#pragma once

#include <stdbool.h>

/* The wire's reasons and the transport's failures, each with its gRPC code. The order fixes the
 * values of the public gpupool_status, so only append. */
#define STATUS_LIST(X) \
    X(OK, OK) \
    X(UNKNOWN, UNKNOWN) \
    X(INVALID_ARGUMENT, INVALID_ARGUMENT) \
    X(OUT_OF_RANGE, OUT_OF_RANGE) \
    X(NOT_FOUND, NOT_FOUND) \
    X(LEASE_LOST, NOT_FOUND) \
    X(OUT_OF_MEMORY, RESOURCE_EXHAUSTED) \
    X(LIMIT_EXCEEDED, RESOURCE_EXHAUSTED) \
    X(DEVICE_FAILED, FAILED_PRECONDITION) \
    X(SHUTTING_DOWN, UNAVAILABLE) \
    X(UNSUPPORTED, UNIMPLEMENTED) \
    X(INTERNAL, INTERNAL) \
    X(OUT_OF_HOST_MEMORY, RESOURCE_EXHAUSTED) \
    X(UNAVAILABLE, UNAVAILABLE) \
    X(DEADLINE_EXCEEDED, DEADLINE_EXCEEDED) \
    X(PROTOCOL_ERROR, INTERNAL) \
    X(CANCELLED, CANCELLED) \
    X(FORKED, FAILED_PRECONDITION) \
    X(INVALID_POINTER, INVALID_ARGUMENT) \
    X(BUFFER_TOO_SMALL, INVALID_ARGUMENT) \
    X(NO_SUCH_HEAP, FAILED_PRECONDITION) \
    X(QUOTA_EXCEEDED, RESOURCE_EXHAUSTED) \
    X(SEALED, FAILED_PRECONDITION) \
    X(NOT_MAPPABLE, FAILED_PRECONDITION) \
    X(WRONG_STATE, FAILED_PRECONDITION) \
    X(UNAUTHENTICATED, UNAUTHENTICATED) \
    X(PERMISSION_DENIED, PERMISSION_DENIED) \
    X(TLS_FAILED, UNAVAILABLE)

#define STATUS_MEMBER(name, code) STATUS_##name,
enum status { STATUS_LIST(STATUS_MEMBER) STATUS_COUNT };

typedef struct gpupool_error gpupool_error;
struct gpupool_error {
    enum status status;
    const char *message;
};

#define PRINTF_LIKE(format_at) __attribute__((format(printf, format_at, (format_at) + 1)))
#define NEVER_NULL __attribute__((returns_nonnull))

/* These never fail: without memory they give error_no_memory(). */
NEVER_NULL PRINTF_LIKE(2) gpupool_error *error_new(enum status status, const char *format, ...);
NEVER_NULL gpupool_error *error_copy(const gpupool_error *error);
NEVER_NULL gpupool_error *error_no_memory(void);
/* For a thread that cannot be started. It names the limits that may be why. */
gpupool_error *error_no_thread(void);

/* clang's analyzer ignores the attribute, and would follow paths that cannot happen. */
#ifdef __clang_analyzer__
static inline gpupool_error *error_is_there(gpupool_error *error)
{
    if (!error)
        __builtin_unreachable();
    return error;
}
#define error_new(...) error_is_there(error_new(__VA_ARGS__))
#define error_copy(error) error_is_there(error_copy(error))
#define error_no_memory() error_is_there(error_no_memory())
#define error_no_thread() error_is_there(error_no_thread())
#endif

/* Takes `error` and gives "CONTEXT: its message". NULL stays NULL. */
PRINTF_LIKE(2) gpupool_error *error_wrap(gpupool_error *error, const char *format, ...);

/* The same with another status, unless it tells of a lack of host memory. */
#define error_restate(error, status, ...) error_with_status(error_wrap(error, __VA_ARGS__), status)
gpupool_error *error_with_status(gpupool_error *error, enum status status);
/* Takes both and keeps the earlier failure. */
gpupool_error *error_first(gpupool_error *first, gpupool_error *second);

void error_free(gpupool_error *error);

static inline bool error_is(const gpupool_error *error, enum status status)
{
    return error && error->status == status;
}

/* Whether the server's answer is missing, so that the call may or may not have taken effect. */
static inline bool error_is_transport(const gpupool_error *error)
{
    return error_is(error, STATUS_UNAVAILABLE) || error_is(error, STATUS_DEADLINE_EXCEEDED) ||
           error_is(error, STATUS_CANCELLED) || error_is(error, STATUS_TLS_FAILED);
}

const char *status_name(enum status status);
enum status status_from_name(const char *name);

/* Returns from the caller if `call` fails. For functions that hold nothing to clean up. */
#define TRY(call) \
    do { \
        gpupool_error *try_error = (call); \
        if (try_error) \
            return try_error; \
    } while (0)
