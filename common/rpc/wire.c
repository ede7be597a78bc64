#include "common/rpc/wire.h"

#include <stdlib.h>

#include "common/limits.h"

#define UNPACK_BUDGET_BYTES (16 * MIB)
/* A message's objects are cut from chunks, which is far cheaper than a malloc for each. A checking
 * build gives each its own, so that a sanitizer sees its end. */
#ifdef GPUPOOL_CHECK_INVARIANTS
enum { CHUNK_BYTES = 0 };
#else
enum { CHUNK_BYTES = 1000 }; /* The most that malloc serves from its thread's cache. */
#endif

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };
/* The longest that protobuf-c reads: of a key or a length, and of any other varint. */
enum { SHORT_VARINT_BYTES = 5, LONG_VARINT_BYTES = 10 };

/* The first chunk starts with the message itself. */
struct chunk {
    struct chunk *next;
    size_t size;
    uint64_t bytes[];
};

struct arena {
    struct chunk *first;
    char *room;
    size_t room_bytes;
    uint64_t spent_bytes;
    bool is_over_budget, has_malloc_failed;
};

static void *arena_take(void *context, size_t size)
{
    struct arena *arena = context;
    size_t rounded = round_up(size, sizeof(uint64_t));
    if (rounded <= arena->room_bytes && arena->room) {
        arena->room_bytes -= rounded;
        arena->room += rounded;
        return arena->room - rounded;
    }
    size_t chunk_bytes = max_u64(size, CHUNK_BYTES);
    arena->spent_bytes += chunk_bytes + sizeof(struct chunk);
    arena->is_over_budget = arena->spent_bytes > UNPACK_BUDGET_BYTES;
    struct chunk *chunk = arena->is_over_budget ? NULL : malloc(sizeof *chunk + chunk_bytes);
    if (!chunk) {
        arena->has_malloc_failed = !arena->is_over_budget;
        return NULL;
    }
    struct chunk **link = arena->first ? &arena->first->next : &arena->first;
    chunk->next = *link;
    chunk->size = chunk_bytes;
    *link = chunk;
    if (chunk_bytes > rounded + arena->room_bytes) {
        arena->room = (char *)chunk->bytes + rounded;
        arena->room_bytes = chunk_bytes - rounded;
    }
    return chunk->bytes;
}

static void arena_keep(void *context, void *block)
{
    (void)context, (void)block;
}

void wire_free(void *message)
{
    for (struct chunk *chunk = message ? CONTAINER_OF(message, struct chunk, bytes) : NULL, *next;
         chunk; chunk = next) {
        next = chunk->next;
        free(chunk);
    }
}

size_t wire_footprint(const void *message)
{
    size_t size = 0;
    for (struct chunk *chunk = CONTAINER_OF(message, struct chunk, bytes); chunk;
         chunk = chunk->next)
        size += sizeof *chunk + chunk->size;
    return size;
}

static gpupool_error *malformed(const ProtobufCMessageDescriptor *type)
{
    return error_new(STATUS_INVALID_ARGUMENT, "the message is not a valid %s", type->name);
}

gpupool_error *wire_unpack_flat(const void *bytes, size_t size,
                                const ProtobufCMessageDescriptor *type, void *out)
{
    struct arena arena = {0};
    ProtobufCAllocator allocator = {arena_take, arena_keep, &arena};
    void *message = arena_take(&arena, type->sizeof_message);
    void *unpacked = message ? protobuf_c_message_unpack(type, &allocator, size, bytes) : NULL;
    if (unpacked) {
        memcpy(message, unpacked, type->sizeof_message);
        memcpy(out, &message, sizeof message);
        return NULL;
    }
    wire_free(message);
    if (arena.is_over_budget)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the %s has too many items; a batch is at most %d", type->name,
                         MAX_BATCH_ITEMS);
    return arena.has_malloc_failed ? error_no_memory() : malformed(type);
}

gpupool_error *wire_unpack(struct parts bytes, const ProtobufCMessageDescriptor *type, void *out)
{
    size_t size = bytes.left_bytes;
    struct parts peek = bytes;
    struct iovec first = size ? parts_next(&peek, size) : (struct iovec){"", 0};
    if (first.iov_len == size)
        return wire_unpack_flat(first.iov_base, size, type, out);

    void *flat = malloc(size);
    if (!flat)
        return error_no_memory();
    parts_read(&bytes, flat, size);
    gpupool_error *error = wire_unpack_flat(flat, size, type, out);
    free(flat);
    return error;
}

static bool read_varint(struct parts *bytes, unsigned most_bytes, uint64_t *out)
{
    *out = 0;
    for (unsigned shift = 0; shift < 7 * most_bytes && bytes->left_bytes; shift += 7) {
        uint8_t byte = *(const uint8_t *)parts_next(bytes, 1).iov_base;
        *out |= (uint64_t)(byte & 0x7F) << shift;
        if (!(byte & 0x80))
            return true;
    }
    return false;
}

/* Steps over one field, and notes its value if that is a run of bytes. */
static bool read_field(struct parts *bytes, uint64_t *out_key, struct parts *out_value)
{
    uint64_t size = 0, ignored;
    if (!read_varint(bytes, SHORT_VARINT_BYTES, out_key))
        return false;
    switch (*out_key & 7) {
    case WIRE_VARINT:
        return read_varint(bytes, LONG_VARINT_BYTES, &ignored);
    case WIRE_64_BITS:
        size = 8;
        break;
    case WIRE_32_BITS:
        size = 4;
        break;
    case WIRE_BYTES:
        if (!read_varint(bytes, SHORT_VARINT_BYTES, &size))
            return false;
        break;
    default:
        return false;
    }
    if (size > bytes->left_bytes)
        return false;
    *out_value = *bytes;
    out_value->left_bytes = size;
    parts_read(bytes, NULL, size);
    return true;
}

/* Copies every field but the payload to `rest`, which may be NULL, and gives their size. As in any
 * protobuf parser, the last of several payloads counts. */
static bool split(struct parts bytes, uint32_t field, uint8_t *rest, size_t *out_rest_bytes,
                  struct parts *out_payload)
{
    *out_rest_bytes = 0;
    *out_payload = (struct parts){0};
    while (bytes.left_bytes) {
        struct parts start = bytes, value;
        uint64_t key;
        if (!read_field(&bytes, &key, &value))
            return false;
        if (key == ((uint64_t)field << 3 | WIRE_BYTES)) {
            *out_payload = value;
            continue;
        }
        size_t size = start.left_bytes - bytes.left_bytes;
        if (rest)
            parts_read(&start, rest + *out_rest_bytes, size);
        *out_rest_bytes += size;
    }
    return true;
}

gpupool_error *wire_unpack_bulk(struct parts bytes, const ProtobufCMessageDescriptor *type,
                                uint32_t field, void *out, struct parts *out_payload)
{
    size_t rest_bytes;
    if (!split(bytes, field, NULL, &rest_bytes, out_payload))
        return malformed(type);
    uint8_t *rest = malloc(rest_bytes + 1);
    if (!rest)
        return error_no_memory();
    split(bytes, field, rest, &rest_bytes, out_payload);
    gpupool_error *error = wire_unpack_flat(rest, rest_bytes, type, out);
    free(rest);
    return error;
}

static size_t write_varint(uint8_t *out, uint64_t value)
{
    size_t size = 0;
    for (; value >= 0x80; value >>= 7)
        out[size++] = (uint8_t)(value | 0x80);
    out[size++] = (uint8_t)value;
    return size;
}

size_t wire_bytes_prefix(uint8_t out[WIRE_MAX_PREFIX_BYTES], uint32_t field, uint64_t size)
{
    size_t used = write_varint(out, (uint64_t)field << 3 | WIRE_BYTES);
    return used + write_varint(out + used, size);
}
