#include "common/rpc/wire.h"

#include <stdlib.h>

#include "common/limits.h"

#define UNPACK_BUDGET_BYTES (16 * MIB)
/* A message's objects are cut from an arena's pages, which is far cheaper than a malloc for each. A
 * checking build gives each its own, so that a sanitizer sees its end. */
#ifdef GPUPOOL_CHECK_INVARIANTS
enum { ARENA_PAGE_BYTES = 0 };
#else
enum { ARENA_PAGE_BYTES = 1000 }; /* The most that malloc serves from its thread's cache. */
#endif

enum { WIRE_VARINT = 0, WIRE_64_BITS = 1, WIRE_BYTES = 2, WIRE_32_BITS = 5 };
/* The longest that protobuf-c reads: of a key or a length, and of any other varint. */
enum { SHORT_VARINT_BYTES = 5, LONG_VARINT_BYTES = 10 };

/* The first page starts with the message itself. */
struct arena_page {
    struct arena_page *next;
    size_t size;
    uint64_t bytes[];
};

struct arena {
    struct arena_page *first;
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
        char *object = arena->room;
        arena->room += rounded;
        arena->room_bytes -= rounded;
        return object;
    }
    size_t page_bytes = max_u64(size, ARENA_PAGE_BYTES);
    arena->spent_bytes += page_bytes + sizeof(struct arena_page);
    arena->is_over_budget = arena->spent_bytes > UNPACK_BUDGET_BYTES;
    if (arena->is_over_budget)
        return NULL;
    struct arena_page *page = malloc(sizeof *page + page_bytes);
    if (!page) {
        arena->has_malloc_failed = true;
        return NULL;
    }
    /* The first page stays first. Later objects are cut from whichever page has more room left. */
    struct arena_page **link = arena->first ? &arena->first->next : &arena->first;
    page->next = *link;
    page->size = page_bytes;
    *link = page;
    if (page_bytes > rounded + arena->room_bytes) {
        arena->room = (char *)page->bytes + rounded;
        arena->room_bytes = page_bytes - rounded;
    }
    return page->bytes;
}

/* Single objects are never freed: wire_free frees all the pages. */
static void arena_keep(void *context, void *object)
{
    (void)context;
    (void)object;
}

void *wire_new(size_t size)
{
    return arena_take(&(struct arena){0}, size);
}

void wire_free(void *message)
{
    if (!message)
        return;
    struct arena_page *page = CONTAINER_OF(message, struct arena_page, bytes);
    while (page) {
        struct arena_page *next = page->next;
        free(page);
        page = next;
    }
}

size_t wire_footprint(const void *message)
{
    size_t size = 0;
    for (struct arena_page *page = CONTAINER_OF(message, struct arena_page, bytes); page;
         page = page->next)
        size += sizeof *page + page->size;
    return size;
}

static bool read_varint(struct iov_reader *bytes, unsigned most_bytes, uint64_t *out)
{
    *out = 0;
    for (unsigned shift = 0; shift < 7 * most_bytes && bytes->left_bytes; shift += 7) {
        uint8_t byte = *(const uint8_t *)iov_reader_next(bytes, 1).iov_base;
        *out |= (uint64_t)(byte & 0x7F) << shift;
        if (!(byte & 0x80))
            return true;
    }
    return false;
}

/* Steps over one field, and notes its value if that has a length. */
static bool read_field(struct iov_reader *bytes, uint64_t *out_key, struct iov_reader *out_value)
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
    iov_reader_read(bytes, NULL, size);
    return true;
}

static bool has_nul(struct iov_reader bytes)
{
    while (bytes.left_bytes) {
        struct iovec next = iov_reader_next(&bytes, bytes.left_bytes);
        if (memchr(next.iov_base, '\0', next.iov_len))
            return true;
    }
    return false;
}

/* protobuf-c gives text as C strings, which would end at a NUL and so mean something else. The
 * bytes are those of a valid message, and no type contains itself. */
static gpupool_error *refuse_nul_in_text(struct iov_reader bytes,
                                         const ProtobufCMessageDescriptor *type)
{
    uint64_t key;
    struct iov_reader value;
    while (read_field(&bytes, &key, &value)) {
        if ((key & 7) != WIRE_BYTES || value.left_bytes == 0)
            continue;
        const ProtobufCFieldDescriptor *field =
            protobuf_c_message_descriptor_get_field(type, (unsigned)(key >> 3));
        if (field && field->type == PROTOBUF_C_TYPE_MESSAGE)
            TRY(refuse_nul_in_text(value, field->descriptor));
        if (field && field->type == PROTOBUF_C_TYPE_STRING && has_nul(value))
            return error_new(STATUS_INVALID_ARGUMENT, "the text in %s.%s must not contain a NUL",
                             type->name, field->name);
    }
    return NULL;
}

static gpupool_error *malformed(const ProtobufCMessageDescriptor *type)
{
    return error_new(STATUS_INVALID_ARGUMENT, "the message is not a valid %s", type->name);
}

static gpupool_error *unpack(const void *bytes, size_t size, const ProtobufCMessageDescriptor *type,
                             void **out)
{
    struct arena arena = {0};
    ProtobufCAllocator allocator = {arena_take, arena_keep, &arena};
    void *message = arena_take(&arena, type->sizeof_message);
    if (!message)
        return error_no_memory();
    void *unpacked = protobuf_c_message_unpack(type, &allocator, size, bytes);
    if (unpacked) {
        memcpy(message, unpacked, type->sizeof_message);
        *out = message;
        return NULL;
    }
    wire_free(message);
    if (arena.is_over_budget)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the %s has too many items; a batch is at most %d", type->name,
                         MAX_BATCH_ITEMS);
    if (arena.has_malloc_failed)
        return error_no_memory();
    return malformed(type);
}

gpupool_error *wire_unpack_flat(const void *bytes, size_t size,
                                const ProtobufCMessageDescriptor *type, void *out)
{
    struct iovec whole = {(void *)bytes, size};
    struct iov_reader all = {.iov = &whole, .left_bytes = size};
    void *message = NULL;
    TRY(unpack(bytes, size, type, &message));
    /* Most messages have no zero byte at all, and are spared a second reading. */
    gpupool_error *error = NULL;
    if (has_nul(all))
        error = refuse_nul_in_text(all, type);
    if (error)
        wire_free(message);
    else
        memcpy(out, &message, sizeof message);
    return error;
}

gpupool_error *wire_unpack(struct iov_reader bytes, const ProtobufCMessageDescriptor *type,
                           void *out)
{
    size_t size = bytes.left_bytes;
    if (size == 0)
        return wire_unpack_flat("", 0, type, out);
    struct iov_reader peek = bytes;
    struct iovec first = iov_reader_next(&peek, size);
    if (first.iov_len == size)
        return wire_unpack_flat(first.iov_base, size, type, out);

    void *flat = malloc(size);
    if (!flat)
        return error_no_memory();
    iov_reader_read(&bytes, flat, size);
    gpupool_error *error = wire_unpack_flat(flat, size, type, out);
    free(flat);
    return error;
}

/* Copies every field but the payload to `rest`, which may be NULL, and gives their size. As in any
 * protobuf parser, the last of several payloads counts. */
static bool split(struct iov_reader bytes, uint32_t field, uint8_t *rest, size_t *out_rest_bytes,
                  struct iov_reader *out_payload)
{
    *out_rest_bytes = 0;
    *out_payload = (struct iov_reader){0};
    while (bytes.left_bytes) {
        struct iov_reader start = bytes, value;
        uint64_t key;
        if (!read_field(&bytes, &key, &value))
            return false;
        if (key == ((uint64_t)field << 3 | WIRE_BYTES)) {
            *out_payload = value;
            continue;
        }
        size_t size = start.left_bytes - bytes.left_bytes;
        if (rest)
            iov_reader_read(&start, rest + *out_rest_bytes, size);
        *out_rest_bytes += size;
    }
    return true;
}

gpupool_error *wire_unpack_bulk(struct iov_reader bytes, const ProtobufCMessageDescriptor *type,
                                uint32_t field, void *out, struct iov_reader *out_payload)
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
