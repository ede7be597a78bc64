/* Follows the HTTP/2 frames between a peer and gRPC, to tell how much the peer makes gRPC hold and
 * to stop its bytes before they are too many. It does no I/O, and leaves it to gRPC to find fault
 * with a frame. */
#pragma once

#include "common/byte_cursor.h"
#include "common/tree.h"

/* gRPC does not say which connection or stream a call is on, so each call gains this header, after
 * all others. It is called the stream's label, and its value is the connection's key and the
 * stream's id, in hex. Keys are secret, so a peer that forges a label misleads the server only
 * about its own connection. */
#define STREAM_HEADER "gpupool-stream"

enum {
    FRAME_HEADER_BYTES = 9,
    MESSAGE_PREFIX_BYTES = 5,
    KEY_DIGITS = 16,
    LABEL_DIGITS = KEY_DIGITS + 8,
    /* The frame that carries the label. Three bytes give the field's kind and its two lengths. */
    STREAM_LABEL_BYTES = FRAME_HEADER_BYTES + 3 + sizeof STREAM_HEADER - 1 + LABEL_DIGITS,
};

/* What a stream has sent, with the bytes that are being asked about. */
struct stream_state {
    uint32_t id;
    uint32_t message_bytes; /* As the latest message announced. */
    uint64_t data_bytes, data_frames;
    bool is_trusted; /* For `may_pass` to keep what it has found out. */
};

/* Whether gRPC may be given `bytes` more to hold. The stream is NULL unless they are a message's.
 * After a refusal it is asked again each time that the bytes are offered. */
typedef bool frames_may_pass(void *context, struct stream_state *stream, uint64_t bytes);

struct frame {
    uint8_t header[FRAME_HEADER_BYTES];
    size_t header_bytes; /* How much of it has come. */
    uint32_t left_bytes; /* Of the payload. */
};

/* It starts zeroed, apart from `may_pass`, its context and the key. */
struct frames {
    frames_may_pass *may_pass;
    void *context;
    uint64_t key;
    uint64_t held_bytes;      /* An estimate of what gRPC holds for the peer. */
    uint64_t transient_bytes; /* Those of them that no open stream accounts for. */

    RB_HEAD(stream_tree, stream) streams;
    size_t preface_bytes;
    struct frame inbound, outbound;
    uint32_t last_stream_id, last_labelled_id;
    uint32_t unlabelled_id; /* The new stream whose headers are coming, or 0. */
    bool owes_label;
    uint32_t window_increment; /* Of the outbound WINDOW_UPDATE, so far. */
};

/* Moves bytes of the peer's to `out`, and advances both cursors. False if `may_pass` stopped it;
 * else it goes on until `in` is empty or `out` nearly full. */
bool frames_from_peer(struct frames *frames, struct byte_cursor *in, struct byte_cursor *out);

/* Sees what gRPC sends, which is never changed or held up. */
void frames_from_grpc(struct frames *frames, const uint8_t *bytes, size_t size);

/* gRPC has had time to be done with closed streams and with frames of no stream. */
void frames_forget_transient(struct frames *frames);

/* Forgets all streams, after which nothing counts as held. */
void frames_clear(struct frames *frames);
