/* The relay must give gRPC a peer's frames as they came, apart from one label for each new stream,
 * and count no byte that its judge did not allow. How the bytes are split, and how often the judge
 * makes them wait, must change nothing.
 *
 * An input is eight bytes that pick the splits and the waits, and then frames. Each has a byte for
 * its type, whose top bit makes it gRPC's, for its flags, its stream and its size, and a payload.
 */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/rpc/server/frames.h"
#include "tests/fuzz/fuzz.h"

enum { HEADERS = 1, CONTINUATION = 9, END_HEADERS = 4, FROM_GRPC = 0x80 };
enum { MOST_BYTES = FRAME_HEADER_BYTES + UINT8_MAX + STREAM_LABEL_BYTES };
enum { LEAST_ROOM = FRAME_HEADER_BYTES + STREAM_LABEL_BYTES };
#define KEY UINT64_C(0x8123456789abcdef)

struct bytes {
    uint8_t at[MOST_BYTES];
    size_t size;
};

struct follower {
    struct frames frames;
    unsigned short *seed; /* NULL for the one that takes each frame whole and never waits. */
    uint64_t allowed_bytes;
};

static size_t pick(const struct follower *follower, size_t most)
{
    return follower->seed ? (size_t)nrand48(follower->seed) % most + 1 : most;
}

static bool judge(void *context, struct stream_state *stream, uint64_t bytes)
{
    struct follower *follower = context;
    REQUIRE(bytes > 0 && (!stream || (stream->data_bytes >= bytes && stream->data_frames > 0)));
    if (pick(follower, 4) == 1)
        return false;
    follower->allowed_bytes += bytes;
    return true;
}

static void append(struct bytes *bytes, const void *more, size_t size)
{
    REQUIRE(bytes->size + size <= sizeof bytes->at);
    memcpy(bytes->at + bytes->size, more, size);
    bytes->size += size;
}

/* Both spans are blocks of their own, so that ASan sees a step past either's end. */
static void feed_from_peer(struct follower *follower, struct bytes sent, struct bytes expected)
{
    struct bytes passed = {0};
    for (size_t done = 0; done < sent.size;) {
        size_t size = pick(follower, sent.size - done);
        size_t room = LEAST_ROOM - 1 + pick(follower, MOST_BYTES);
        uint8_t *from = malloc(size), *to = malloc(room);
        REQUIRE(from && to);
        struct byte_cursor in = {memcpy(from, sent.at + done, size), size}, out = {to, room};
        if (frames_from_peer(&follower->frames, &in, &out))
            REQUIRE(in.size < size);
        done += size - in.size;
        append(&passed, to, room - out.size);
        free(from);
        free(to);
        REQUIRE(follower->frames.held_bytes <= follower->allowed_bytes);
    }
    REQUIRE(passed.size == expected.size && memcmp(passed.at, expected.at, passed.size) == 0);
}

static void feed_from_grpc(struct follower *follower, struct bytes sent)
{
    for (size_t done = 0, size; done < sent.size; done += size) {
        size = pick(follower, sent.size - done);
        frames_from_grpc(&follower->frames, sent.at + done, size);
    }
}

static struct bytes frame_of(uint8_t type, uint8_t flags, uint8_t stream, struct input payload)
{
    struct bytes frame = {{0, 0, (uint8_t)payload.left, type, flags, 0, 0, 0, stream},
                          FRAME_HEADER_BYTES};
    append(&frame, payload.bytes, payload.left);
    return frame;
}

static struct bytes label_of(uint8_t stream)
{
    char field[64];
    int size = snprintf(field, sizeof field, "%c\16gpupool-stream\30%" PRIx64 "%08x", 0, KEY,
                        (unsigned)stream);
    return frame_of(CONTINUATION, END_HEADERS, stream,
                    (struct input){(const uint8_t *)field, (size_t)size});
}

struct model {
    uint8_t last_stream, unlabelled;
};

static struct bytes expect(struct model *model, uint8_t type, uint8_t flags, uint8_t stream,
                           struct input payload)
{
    if (type == HEADERS && stream % 2 && stream > model->last_stream) {
        model->last_stream = stream;
        model->unlabelled = stream;
    }
    bool ends_headers = (type == HEADERS || type == CONTINUATION) && flags & END_HEADERS;
    if (!ends_headers || !stream || stream != model->unlabelled)
        return frame_of(type, flags, stream, payload);
    model->unlabelled = 0;
    struct bytes frame = frame_of(type, flags ^ END_HEADERS, stream, payload);
    struct bytes label = label_of(stream);
    append(&frame, label.at, label.size);
    return frame;
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    static const struct bytes preface = {"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", 24};
    struct input input = {data, size};
    unsigned short seed[4];
    memcpy(seed, &(uint64_t){take_u64(&input)}, sizeof seed);
    struct follower both[] = {{.seed = NULL}, {.seed = seed}};
    for (size_t i = 0; i < COUNT_OF(both); i++) {
        both[i].frames = (struct frames){.may_pass = judge, .context = &both[i], .key = KEY};
        feed_from_peer(&both[i], preface, preface);
    }

    for (struct model model = {0}; input.left;) {
        uint8_t kind = take_byte(&input), flags = take_byte(&input), stream = take_byte(&input);
        uint8_t type = kind % 16;
        struct input payload = take_bytes(&input, take_byte(&input));
        struct bytes frame = frame_of(type, flags, stream, payload);
        struct bytes expected = frame;
        if (!(kind & FROM_GRPC))
            expected = expect(&model, type, flags, stream, payload);
        for (size_t i = 0; i < COUNT_OF(both); i++) {
            if (kind & FROM_GRPC)
                feed_from_grpc(&both[i], frame);
            else
                feed_from_peer(&both[i], frame, expected);
        }
        REQUIRE(both[0].frames.held_bytes == both[1].frames.held_bytes);
    }

    for (size_t i = 0; i < COUNT_OF(both); i++) {
        frames_clear(&both[i].frames);
        REQUIRE(both[i].frames.held_bytes == 0);
    }
    return 0;
}
