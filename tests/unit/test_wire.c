/* The hand-written reader of bulk messages, against protobuf-c. */
#include "common/messages.h"
#include "common/rpc/wire.h"
#include "tests/unit/unit.h"

enum { MAX_BYTES = 1024 };

/* Cuts the bytes into pieces of 0 to 4, so that keys and lengths straddle them. */
static struct iov_reader shred(uint8_t *bytes, size_t size)
{
    static struct iovec pieces[8 * MAX_BYTES];
    for (size_t done = 0, i = 0; done < size; done += pieces[i++].iov_len)
        pieces[i] = (struct iovec){bytes + done, min_u64(random_below(5), size - done)};
    return (struct iov_reader){.iov = pieces, .left_bytes = size};
}

static size_t append_random_message(uint8_t *out)
{
    uint8_t data[200];
    for (size_t i = 0; i < sizeof data; i++)
        data[i] = (uint8_t)next_random();
    PbRange range = pb_range();
    range.offset = next_random();
    PbWriteRequest request = pb_write_request();
    request.n_ranges = random_below(3);
    request.ranges = (PbRange *[]){&range, &range};
    request.data = (ProtobufCBinaryData){random_below(sizeof data), data};
    return gpupool__v1__write_request__pack(&request, out);
}

static void compare_readers(uint8_t *bytes, size_t size, bool is_damaged)
{
    PbWriteRequest *ours = NULL, *theirs = gpupool__v1__write_request__unpack(NULL, size, bytes);
    struct iov_reader payload;
    gpupool_error *error = wire_unpack_bulk(shred(bytes, size), PB_TYPE(write_request),
                                            WRITE_DATA_FIELD, &ours, &payload);
    /* They may differ on whether an over-long key or length is an error. */
    assert_true(is_damaged || (theirs && !error));
    if (theirs && !error) {
        uint8_t data[MAX_BYTES];
        assert_int_equal(ours->n_ranges, theirs->n_ranges);
        for (size_t i = 0; i < ours->n_ranges; i++)
            assert_int_equal(ours->ranges[i]->offset, theirs->ranges[i]->offset);
        if (ours->data.len == 0) {
            assert_int_equal(payload.left_bytes, theirs->data.len);
            iov_reader_read(&payload, data, theirs->data.len);
            assert_memory_equal(data, theirs->data.data, theirs->data.len);
        }
    }
    error_free(error);
    wire_free(ours);
    gpupool__v1__write_request__free_unpacked(theirs, NULL);
}

TEST(it_reads_what_protobuf_c_reads)
{
    static const uint8_t unknown_fields[] = {0x78, 0x81, 0x01, 0x75, 1, 2, 3, 4, 0x69,
                                             1,    2,    3,    4,    5, 6, 7, 8};
    for (int run = 0; run < 20000; run++) {
        uint8_t bytes[MAX_BYTES];
        size_t size = 0;
        for (uint64_t count = random_below(4); count > 0; count--) {
            size += append_random_message(bytes + size);
            if (random_below(2))
                size = (size_t)((uint8_t *)mempcpy(bytes + size, unknown_fields,
                                                   sizeof unknown_fields) -
                                bytes);
        }
        bool is_damaged = size && random_below(2);
        if (is_damaged) {
            bytes[random_below(size)] = (uint8_t)next_random();
            size -= random_below(2) * random_below(size);
        }
        compare_readers(bytes, size, is_damaged);
    }
}

TEST(a_truncated_payload_is_refused)
{
    uint8_t bytes[] = {0x12, 0x05, 'a', 'b'};
    PbWriteRequest *request = NULL;
    struct iov_reader payload;
    assert_fails(wire_unpack_bulk(shred(bytes, sizeof bytes), PB_TYPE(write_request),
                                  WRITE_DATA_FIELD, &request, &payload),
                 INVALID_ARGUMENT, "not a valid gpupool.v1.WriteRequest");
}

TEST(a_small_message_cannot_take_much_memory)
{
    static uint8_t bytes[MIB];
    for (size_t i = 0; i < sizeof bytes; i += 2)
        bytes[i] = 0x0A; /* An empty range. */
    PbReadRequest *request = NULL;
    struct iov_reader all = {.iov = &(struct iovec){bytes, sizeof bytes},
                             .left_bytes = sizeof bytes};
    assert_fails(wire_unpack(all, PB_TYPE(read_request), &request), INVALID_ARGUMENT,
                 "too many items");
}

int main(void)
{
    const struct CMUnitTest tests[] = {
        cmocka_unit_test(it_reads_what_protobuf_c_reads),
        cmocka_unit_test(a_truncated_payload_is_refused),
        cmocka_unit_test(a_small_message_cannot_take_much_memory),
    };
    return cmocka_run_group_tests(tests, NULL, NULL);
}
