/* gRPC's C API, and the settings that the client and the server share. Only files in common/rpc
 * include it. */
#pragma once

#include <grpc/byte_buffer.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#include <grpc/support/alloc.h>

/* Debian 12 has gRPC 1.51. The releases that have this header differ from it in a few ways. */
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#define IS_NEWER_GRPC 1
#else
#define IS_NEWER_GRPC 0
#endif

#include "common/limits.h"

#define INTEGER_ARG(name, number) \
    { \
        .type = GRPC_ARG_INTEGER, .key = (char *)(name), .value.integer = (int)(number) \
    }

/* What each stream may have in flight. By default the window grows without a useful bound. */
#define WINDOW_BYTES (2 * MIB)

/* The keepalive timeout is above the 5 s at which a client that makes no calls polls. Compression
 * is off because a message's limit is only checked once it has been inflated. The minimal stack
 * drops the filters that are then unused. In some releases that limit goes with them, so the server
 * checks it too. */
#define SHARED_ARGS \
    INTEGER_ARG(GRPC_ARG_MAX_RECEIVE_MESSAGE_LENGTH, MAX_MESSAGE_BYTES), \
        INTEGER_ARG(GRPC_ARG_MINIMAL_STACK, 1), INTEGER_ARG(GRPC_ARG_HTTP2_BDP_PROBE, 0), \
        INTEGER_ARG(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, WINDOW_BYTES), \
        INTEGER_ARG(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, PIECE_BYTES), \
        INTEGER_ARG(GRPC_COMPRESSION_CHANNEL_ENABLED_ALGORITHMS_BITSET, 1 << GRPC_COMPRESS_NONE), \
        INTEGER_ARG(GRPC_ARG_KEEPALIVE_TIME_MS, 20000), \
        INTEGER_ARG(GRPC_ARG_KEEPALIVE_TIMEOUT_MS, 10000), \
        INTEGER_ARG("grpc.http2.ping_timeout_ms", 10000), \
        INTEGER_ARG(GRPC_ARG_HTTP2_MAX_PINGS_WITHOUT_DATA, 0)
