/* Protobuf messages on their way in. A message is freed with wire_free. */
#pragma once

#include <protobuf-c/protobuf-c.h>

#include "common/error.h"
#include "common/iov_reader.h"

/* Unpacks within a memory budget, since a small message can describe a great many objects.
 * Text with a NUL in it is refused. */
gpupool_error *wire_unpack(struct iov_reader bytes, const ProtobufCMessageDescriptor *type,
                           void *out);
gpupool_error *wire_unpack_flat(const void *bytes, size_t size,
                                const ProtobufCMessageDescriptor *type, void *out);

/* The same, but the bytes field `field` stays where it is and *out_payload reads it there. */
gpupool_error *wire_unpack_bulk(struct iov_reader bytes, const ProtobufCMessageDescriptor *type,
                                uint32_t field, void *out, struct iov_reader *out_payload);

/* Room for a message that is not unpacked but made, with all that it points to. It is not cleared.
 * NULL without memory. */
void *wire_new(size_t size);

/* The memory that one takes. */
size_t wire_footprint(const void *message);

/* Only for what these functions made. Takes NULL. */
void wire_free(void *message);

enum { WIRE_MAX_PREFIX_BYTES = 16 };

/* Writes the key and length that precede a bytes field's payload, and returns their size. */
size_t wire_bytes_prefix(uint8_t out[WIRE_MAX_PREFIX_BYTES], uint32_t field, uint64_t size);
