/* One message's bytes, as gRPC carries them. */
#pragma once

#include "common/rpc/wire.h"

/* All zero is no message. An empty message is not that. */
struct rpc_buffer {
    struct grpc_byte_buffer *bytes;
    struct iovec *iovs; /* Made by rpc_buffer_read. */
};

struct rpc_buffer rpc_buffer_pack(const void *message);
struct rpc_buffer rpc_buffer_copy(const void *packed, size_t size);

/* A message of the small fields in `header`, which may be NULL, and a bytes field. It takes the
 * payload, which is from malloc: gRPC can hold on to a buffer for as long as a peer is stopped, so
 * it is never lent memory that anyone else needs back. */
struct rpc_buffer rpc_buffer_bulk(const void *header, uint32_t field, void *payload, size_t size);

/* The same bytes, for another owner. No message stays none, and has no size. */
struct rpc_buffer rpc_buffer_share(struct rpc_buffer buffer);
size_t rpc_buffer_size(struct rpc_buffer buffer);

/* A reader over the bytes in place, valid until the buffer is cleared. */
gpupool_error *rpc_buffer_read(struct rpc_buffer *buffer, struct iov_reader *out);
gpupool_error *rpc_buffer_unpack(struct rpc_buffer *buffer, const ProtobufCMessageDescriptor *type,
                                 void *out);

void rpc_buffer_clear(struct rpc_buffer *buffer);
