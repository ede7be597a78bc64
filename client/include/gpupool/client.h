/* The version, errors and clients. The rules for all calls are in gpupool.h. */
#ifndef GPUPOOL_CLIENT_H
#define GPUPOOL_CLIENT_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

#define GPUPOOL_VERSION "0.2.0"

#if defined(__GNUC__)
#define GPUPOOL_API __attribute__((visibility("default")))
#define GPUPOOL_MUST_USE __attribute__((warn_unused_result))
#else
#define GPUPOOL_API
#define GPUPOOL_MUST_USE
#endif
#define GPUPOOL_FALLIBLE GPUPOOL_API GPUPOOL_MUST_USE gpupool_error *

#define GPUPOOL_UNLIMITED UINT64_MAX

/* The version of the library that is loaded, which may be newer than GPUPOOL_VERSION. */
GPUPOOL_API const char *gpupool_version(void);

/* ---- Errors ---- */

/* Statuses are only ever appended, so expect ones that this header does not list. */
typedef int32_t gpupool_status;
enum {
    GPUPOOL_OK = 0,
    GPUPOOL_UNKNOWN = 1,             /* A newer server gave a reason that this library lacks. */
    GPUPOOL_INVALID_ARGUMENT = 2,    /* Nonsense, or past a limit of one request. */
    GPUPOOL_OUT_OF_RANGE = 3,        /* A range that leaves its allocation. */
    GPUPOOL_NOT_FOUND = 4,           /* No such device, allocation or name. */
    GPUPOOL_LEASE_LOST = 5,          /* The lease has ended, and its memory is gone. */
    GPUPOOL_OUT_OF_MEMORY = 6,       /* The device cannot hold the request now. */
    GPUPOOL_LIMIT_EXCEEDED = 7,      /* Too many leases, allocations or streams. */
    GPUPOOL_DEVICE_FAILED = 8,       /* See the device's unavailable_reason. */
    GPUPOOL_SHUTTING_DOWN = 9,       /* The server is stopping. */
    GPUPOOL_UNSUPPORTED = 10,        /* The server or the library is too old for this. */
    GPUPOOL_INTERNAL = 11,           /* A fault in gpupool or the driver. */
    GPUPOOL_OUT_OF_HOST_MEMORY = 12, /* malloc failed, here or in the server. */
    GPUPOOL_UNAVAILABLE = 13,        /* The server cannot be reached. */
    GPUPOOL_DEADLINE_EXCEEDED = 14,  /* The server did not answer in time. */
    GPUPOOL_PROTOCOL_ERROR = 15,     /* What answered is not a gpupool server. */
    GPUPOOL_CANCELLED = 16,          /* The call was given up before it finished. */
    GPUPOOL_FORKED = 17,             /* Called in the child of a process that had connected. */
    GPUPOOL_INVALID_POINTER = 18,    /* Not a live allocation of this client. */
    GPUPOOL_BUFFER_TOO_SMALL = 19,   /* The caller's buffer cannot hold the result. */
    GPUPOOL_NO_SUCH_HEAP = 20,       /* The device lacks that heap. */
    GPUPOOL_QUOTA_EXCEEDED = 21,     /* Over the tenant's quota or the lease's limit. */
    GPUPOOL_SEALED = 22,             /* The memory is sealed, and so read-only. */
    GPUPOOL_NOT_MAPPABLE = 23,       /* That memory cannot be mapped, or not from here. */
    GPUPOOL_WRONG_STATE = 24,        /* Not the name's writer, or a write is under way. */
    GPUPOOL_UNAUTHENTICATED = 25,    /* The server does not know the caller. */
    GPUPOOL_PERMISSION_DENIED = 26,  /* The caller's role does not allow it. */
    GPUPOOL_TLS_FAILED = 27,         /* No secure connection could be made. */
};

typedef struct gpupool_error gpupool_error;

/* NULL is GPUPOOL_OK, with an empty message. The message lives as long as the error. */
GPUPOOL_API gpupool_status gpupool_error_status(const gpupool_error *error);
GPUPOOL_API const char *gpupool_error_message(const gpupool_error *error);
GPUPOOL_API void gpupool_error_free(gpupool_error *error);
/* "OUT_OF_MEMORY" for GPUPOOL_OUT_OF_MEMORY, and so on: the wire's reason. Never NULL. */
GPUPOOL_API const char *gpupool_status_name(gpupool_status status);

/* ---- Clients ---- */

typedef struct gpupool_client gpupool_client;

typedef struct gpupool_options {
    size_t struct_size;
    uint64_t timeout_ms; /* Each call's deadline. Default: GPUPOOL_TIMEOUT, else 10 s. */
    /* Each default is the environment variable with that name, as in GPUPOOL_TOKEN_FILE. An
     * empty string turns that off. */
    const char *token; /* The tenant's secret. */
    const char *token_file;
    const char *tls_ca;   /* A PEM file of whom to trust. With it, TCP connections use TLS. */
    const char *tls_cert; /* PEM files that say who this client is. */
    const char *tls_key;
    const char *tls_server_name; /* What servers' certificates must name, if not their host. */
    uint64_t insecure;           /* Not 0: the token may go beyond loopback without TLS. */
} gpupool_options;

/* Makes a client for `servers`, which commas or white space separate: unix:PATH, HOST:PORT, and
 * dns:NAME:PORT, which stands for every address that the name has from time to time. NULL means
 * GPUPOOL_SERVERS, else the local daemon's default socket. Servers are first contacted when a call
 * needs them, and again whenever a connection breaks, so this fails only on bad settings. */
GPUPOOL_FALLIBLE gpupool_connect(const char *servers, const gpupool_options *options,
                                 gpupool_client **out);

/* Releases every lease, and destroys the client with all its handles and pointers. Takes NULL. */
GPUPOOL_API void gpupool_disconnect(gpupool_client *client);

/* How many servers the client has now, reached or not. It may wait for the first look-up of a dns:
 * entry, and one without addresses counts as one server. */
GPUPOOL_API size_t gpupool_server_count(const gpupool_client *client);

#ifdef __cplusplus
}
#endif

#endif
