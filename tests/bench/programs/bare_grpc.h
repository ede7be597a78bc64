/* The bare gRPC baseline: the C core with no message format, no checks and no copy that it can
 * avoid. It shares no code with gpupool. */
#pragma once

#include <grpc/byte_buffer_reader.h>
#include <grpc/grpc.h>
#include <grpc/grpc_security.h>
#if __has_include(<grpc/credentials.h>)
#include <grpc/credentials.h>
#endif
#include <malloc.h>
#include <string.h>

#include "tests/bench/programs/loops.h"

/* Write and Read move all of the server's memory. Prepare starts with its size. Discard gives its
 * pages back to the system. */
enum method { CALL, PREPARE, DISCARD, WRITE, READ, METHOD_COUNT };
static const char *const method_names[METHOD_COUNT] = {
    "/bare.Bare/Call",  "/bare.Bare/Prepare", "/bare.Bare/Discard",
    "/bare.Bare/Write", "/bare.Bare/Read",
};

#define MESSAGE_BYTES MIB

#define SETTING(name, number) \
    { \
        .type = GRPC_ARG_INTEGER, .key = (char *)(name), .value.integer = (int)(number) \
    }

static inline const grpc_channel_args *bare_settings(void)
{
    static grpc_arg settings[] = {
        SETTING(GRPC_ARG_ENABLE_RETRIES, 0),
        SETTING(GRPC_ARG_ENABLE_HTTP_PROXY, 0),
        SETTING(GRPC_ARG_ALLOW_REUSEPORT, 0),
        SETTING(GRPC_ARG_HTTP2_BDP_PROBE, 0),
        SETTING(GRPC_ARG_HTTP2_STREAM_LOOKAHEAD_BYTES, 4 * MESSAGE_BYTES),
        SETTING(GRPC_ARG_HTTP2_MAX_FRAME_SIZE, 2 * MESSAGE_BYTES),
    };
    static const grpc_channel_args all = {COUNT_OF(settings), settings};
    /* Otherwise malloc may trim its heap after each message, which halves a stream's rate. */
    MUST(mallopt(M_MMAP_THRESHOLD, 4 * MESSAGE_BYTES) && mallopt(M_TRIM_THRESHOLD, 32 * MIB));
    return &all;
}

/* The bytes are lent, not copied. */
static inline grpc_byte_buffer *message_over(const void *bytes, size_t size)
{
    grpc_slice slice = grpc_slice_from_static_buffer(bytes, size);
    return grpc_raw_byte_buffer_create(&slice, 1);
}

/* Copies a message out, destroys it and returns its size. */
static inline size_t message_drain(grpc_byte_buffer *message, void *target, size_t room)
{
    grpc_byte_buffer_reader reader;
    size_t size = 0;
    MUST(message && grpc_byte_buffer_length(message) <= room);
    MUST(grpc_byte_buffer_reader_init(&reader, message));
    for (grpc_slice *slice; grpc_byte_buffer_reader_peek(&reader, &slice);) {
        memcpy((char *)target + size, GRPC_SLICE_START_PTR(*slice), GRPC_SLICE_LENGTH(*slice));
        size += GRPC_SLICE_LENGTH(*slice);
    }
    grpc_byte_buffer_reader_destroy(&reader);
    grpc_byte_buffer_destroy(message);
    return size;
}

static inline grpc_op op_send(grpc_byte_buffer *message)
{
    return (grpc_op){.op = GRPC_OP_SEND_MESSAGE, .data.send_message.send_message = message};
}

static inline grpc_op op_receive(grpc_byte_buffer **out)
{
    return (grpc_op){.op = GRPC_OP_RECV_MESSAGE, .data.recv_message.recv_message = out};
}

static inline void start_batch(grpc_call *call, const grpc_op *ops, size_t count, void *tag)
{
    MUST(grpc_call_start_batch(call, ops, count, tag, NULL) == GRPC_CALL_OK);
}
