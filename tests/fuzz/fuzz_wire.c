/* The hand-written wire code must read what protobuf-c reads, however the bytes are split.
 *
 * An input is one byte that picks the type, eight sizes of slices, and the message. */
#include <stdlib.h>

#include "common/messages.h"
#include "common/rpc/buffer.h"
#include "common/rpc/status.h"
#include "tests/fuzz/fuzz.h"

enum { SLICES = 9 };

/* Each slice is a block of its own, so that ASan sees a read past its end. */
static struct iov_reader split(struct input cuts, struct input bytes, struct iovec slices[SLICES])
{
    struct iov_reader all = {.iov = slices, .left_bytes = bytes.left};
    for (size_t i = 0; i < SLICES; i++) {
        struct input slice = take_bytes(&bytes, i + 1 < SLICES ? take_byte(&cuts) : bytes.left);
        slices[i] = (struct iovec){malloc(max_u64(slice.left, 1)), slice.left};
        REQUIRE(slices[i].iov_base);
        memcpy(slices[i].iov_base, slice.bytes, slice.left);
    }
    return all;
}

static void require_same(const ProtobufCMessage *ours, const ProtobufCMessage *theirs)
{
    size_t size = protobuf_c_message_get_packed_size(theirs);
    REQUIRE(protobuf_c_message_get_packed_size(ours) == size);
    uint8_t *packed = malloc(2 * size + 1);
    REQUIRE(packed);
    protobuf_c_message_pack(ours, packed);
    protobuf_c_message_pack(theirs, packed + size);
    REQUIRE(memcmp(packed, packed + size, size) == 0);
    free(packed);
}

/* Only text with a NUL is refused here and taken by protobuf-c. */
static void require_same_verdict(const gpupool_error *error, const ProtobufCMessage *ours,
                                 const ProtobufCMessage *theirs, struct input flat)
{
    if (!error) {
        REQUIRE(ours && theirs);
        return;
    }
    REQUIRE(error_is(error, STATUS_INVALID_ARGUMENT) && !ours);
    if (theirs)
        REQUIRE(strstr(error->message, "NUL") && memchr(flat.bytes, '\0', flat.left));
}

static void check_plain(struct iov_reader parts, struct input flat,
                        const ProtobufCMessageDescriptor *type)
{
    ProtobufCMessage *ours = NULL;
    ProtobufCMessage *theirs = protobuf_c_message_unpack(type, NULL, flat.left, flat.bytes);
    gpupool_error *error = wire_unpack(parts, type, &ours);
    require_same_verdict(error, ours, theirs, flat);
    if (ours)
        require_same(ours, theirs);
    error_free(error);
    wire_free(ours);
    protobuf_c_message_free_unpacked(theirs, NULL);
}

static ProtobufCBinaryData *data_of(ProtobufCMessage *message, uint32_t field)
{
    size_t offset = protobuf_c_message_descriptor_get_field(message->descriptor, field)->offset;
    return (ProtobufCBinaryData *)(void *)((char *)message + offset);
}

/* Sends the payload on as a copy would, and lends the header what arrives. */
static ProtobufCMessage *rejoin(ProtobufCMessage *header, uint32_t field, struct iov_reader payload)
{
    size_t size = payload.left_bytes;
    void *bytes = malloc(size + 1);
    REQUIRE(bytes && data_of(header, field)->len == 0);
    iov_reader_read(&payload, bytes, size);
    struct rpc_buffer buffer = rpc_buffer_bulk(NULL, field, bytes, size);
    ProtobufCMessage *arrived = NULL;
    REQUIRE_OK(rpc_buffer_unpack(&buffer, header->descriptor, &arrived));
    *data_of(header, field) = *data_of(arrived, field);
    rpc_buffer_clear(&buffer);
    return arrived;
}

static void check_bulk(struct iov_reader parts, struct input flat,
                       const ProtobufCMessageDescriptor *type, uint32_t field)
{
    ProtobufCMessage *ours = NULL;
    struct iov_reader payload;
    ProtobufCMessage *theirs = protobuf_c_message_unpack(type, NULL, flat.left, flat.bytes);
    gpupool_error *error = wire_unpack_bulk(parts, type, field, &ours, &payload);
    require_same_verdict(error, ours, theirs, flat);
    if (ours) {
        ProtobufCMessage *arrived = rejoin(ours, field, payload);
        require_same(ours, theirs);
        wire_free(arrived);
    }
    error_free(error);
    wire_free(ours);
    protobuf_c_message_free_unpacked(theirs, NULL);
}

static bool contains(struct input bytes, const char *text)
{
    return memmem(bytes.bytes, bytes.left, text, strlen(text)) != NULL;
}

static void check_details(struct input flat, uint8_t choice)
{
    char *text = input_text(flat);
    gpupool_error *error = error_new((enum status)(choice % (STATUS_COUNT - 1) + 1), "%s", text);
    grpc_metadata trailer = status_pack_trailer(error);
    grpc_metadata_array trailers = {.count = 1, .metadata = &trailer};
    REQUIRE(status_from_trailers(&trailers) == error->status);
    grpc_slice_unref(trailer.value);

    /* Whatever a proxy or another kind of server sends, no reason is made up. */
    trailer.value = grpc_slice_from_static_buffer(flat.bytes, flat.left);
    enum status reason = status_from_trailers(&trailers);
    REQUIRE(reason < STATUS_COUNT);
    REQUIRE(reason == STATUS_OK || (contains(flat, "gpupool") && contains(flat, "ErrorInfo")));
    REQUIRE(reason <= STATUS_UNKNOWN || contains(flat, status_name(reason)));
    trailer.key = grpc_slice_from_static_string("other-bin");
    REQUIRE(status_from_trailers(&trailers) == STATUS_OK);
    error_free(error);
    free(text);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
#define TYPES(service, Rpc, rpc, ...) PB_TYPE(rpc##_request), PB_TYPE(rpc##_response),
    static const ProtobufCMessageDescriptor *const types[] = {RPC_LIST(TYPES)};
    struct input input = {data, size};
    struct iovec slices[SLICES];
    uint8_t choice = take_byte(&input);
    struct input cuts = take_bytes(&input, SLICES - 1);
    struct iov_reader parts = split(cuts, input, slices);
    check_plain(parts, input, types[choice % COUNT_OF(types)]);
    check_bulk(parts, input, PB_TYPE(write_request), WRITE_DATA_FIELD);
    check_bulk(parts, input, PB_TYPE(read_response), READ_DATA_FIELD);
    check_details(input, choice);
    for (size_t i = 0; i < SLICES; i++)
        free(slices[i].iov_base);
    return 0;
}
