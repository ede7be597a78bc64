#include "common/rpc/buffer.h"

#include <stdlib.h>

#include "common/rpc/grpc_api.h"

static struct rpc_buffer from_slices(grpc_slice *slices, size_t count)
{
    struct rpc_buffer buffer = {.bytes = grpc_raw_byte_buffer_create(slices, count)};
    for (size_t i = 0; i < count; i++)
        grpc_slice_unref(slices[i]);
    return buffer;
}

struct rpc_buffer rpc_buffer_pack(const void *message)
{
    grpc_slice slice = grpc_slice_malloc(protobuf_c_message_get_packed_size(message));
    protobuf_c_message_pack(message, GRPC_SLICE_START_PTR(slice));
    return from_slices(&slice, 1);
}

struct rpc_buffer rpc_buffer_copy(const void *packed, size_t size)
{
    grpc_slice slice = grpc_slice_from_copied_buffer(packed, size);
    return from_slices(&slice, 1);
}

struct rpc_buffer rpc_buffer_bulk(const void *header, uint32_t field, void *payload, size_t size)
{
    uint8_t prefix[WIRE_MAX_PREFIX_BYTES];
    size_t prefix_bytes = wire_bytes_prefix(prefix, field, size);
    size_t header_bytes = header ? protobuf_c_message_get_packed_size(header) : 0;
    grpc_slice slices[] = {grpc_slice_malloc(header_bytes + prefix_bytes),
                           grpc_slice_new(payload, size, free)};
    if (header)
        protobuf_c_message_pack(header, GRPC_SLICE_START_PTR(slices[0]));
    memcpy(GRPC_SLICE_START_PTR(slices[0]) + header_bytes, prefix, prefix_bytes);
    return from_slices(slices, COUNT_OF(slices));
}

struct rpc_buffer rpc_buffer_share(struct rpc_buffer buffer)
{
    if (!buffer.bytes)
        return (struct rpc_buffer){0};
    return (struct rpc_buffer){.bytes = grpc_byte_buffer_copy(buffer.bytes)};
}

size_t rpc_buffer_size(struct rpc_buffer buffer)
{
    return buffer.bytes ? grpc_byte_buffer_length(buffer.bytes) : 0;
}

gpupool_error *rpc_buffer_read(struct rpc_buffer *buffer, struct iov_reader *out)
{
    INVARIANT(buffer->bytes);
    grpc_slice_buffer *slices = &buffer->bytes->data.raw.slice_buffer;
    free(buffer->iovs);
    buffer->iovs = calloc(slices->count + 1, sizeof *buffer->iovs);
    if (!buffer->iovs)
        return error_no_memory();
    for (size_t i = 0; i < slices->count; i++)
        buffer->iovs[i] = (struct iovec){GRPC_SLICE_START_PTR(slices->slices[i]),
                                         GRPC_SLICE_LENGTH(slices->slices[i])};
    *out = (struct iov_reader){.iov = buffer->iovs, .left_bytes = slices->length};
    return NULL;
}

gpupool_error *rpc_buffer_unpack(struct rpc_buffer *buffer, const ProtobufCMessageDescriptor *type,
                                 void *out)
{
    struct iov_reader bytes = {0};
    if (!buffer->bytes)
        return error_new(STATUS_INVALID_ARGUMENT, "the call carried no %s", type->name);
    TRY(rpc_buffer_read(buffer, &bytes));
    return wire_unpack(bytes, type, out);
}

void rpc_buffer_clear(struct rpc_buffer *buffer)
{
    if (buffer->bytes)
        grpc_byte_buffer_destroy(buffer->bytes);
    free(buffer->iovs);
    *buffer = (struct rpc_buffer){0};
}
