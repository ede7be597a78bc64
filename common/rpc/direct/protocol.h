/* The direct protocol, which libgpupool speaks in place of gRPC for its frequent calls.
 *
 * The client opens a connection with a hello and its token, and the daemon answers with a hello.
 * After that both send frames, and the connection carries one call at a time:
 *
 *   the client                            the daemon
 *   CALL, with the request
 *   for a Write, DATA up to the LAST      for a Read, DATA; for a slow Write, PROGRESS
 *                                         ANSWER, with the reply or the error's message
 *
 * The daemon may answer a Write before its LAST frame. It then skips the frames that are left, and
 * the client can end them early. A Read that fails may have zeros at the end of its last DATA. */
#pragma once

#include "common/limits.h"

_Static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "the structs are sent as they are");

/* ---- The hello ---- */

/* Its first byte is neither TLS's nor HTTP/2's. It ends a request for an HTTP/1 server, which then
 * never logs the token. */
#define DIRECT_MAGIC "\x89gpupool/1\r\n\r\n"
enum { DIRECT_FIRST_BYTE = 0x89 };
/* Over TLS. Each name stands after its length, and the first is preferred. */
#define DIRECT_ALPN "gpupool/1"
#define ALPN_LIST "\x09" DIRECT_ALPN "\x02h2"

/* From the client it asks for a ring. From the daemon it comes with the ring's descriptor. */
enum { HELLO_WITH_RING = 1 };

/* An HTTP/2 server waits for 24 bytes before it finds that they are not its own. */
struct hello {
    char magic[16];
    uint32_t flags;
    uint32_t token_bytes; /* The client's, which follow. */
    uint64_t calls; /* The daemon's: a bit for each that it serves. 0 sends the client to gRPC. */
};

/* ---- Calls ---- */

/* X(number, rpc): those whose request and reply are the RPC's own messages. */
#define DIRECT_RPCS(X) \
    X(1, allocate) \
    X(2, free) \
    X(3, get_memory_stats) \
    X(4, renew_leases) \
    X(5, fill) \
    X(6, copy) \
    X(7, open_session) \
    X(11, find_keys) \
    X(12, delete_keys)

#define DIRECT_MEMBER(number, rpc) DIRECT_##rpc = (number),

/* A number keeps its meaning for good. */
enum direct_call {
    DIRECT_RPCS(DIRECT_MEMBER)
    /* Their requests are lists of direct_range. Write's reply is its RPC's, and Read has none. */
    DIRECT_write = 8,
    DIRECT_read = 9,
    /* A brief GetMemoryStats, with the reply of flat_stats.h. */
    DIRECT_flat_stats = 10,
    /* These go as a Write and a Read do. Their requests and replies are their RPCs' first and last
     * messages, and the values are in DATA frames. Those of a get begin with each key's size, as a
     * uint32_t. */
    DIRECT_put_values = 13,
    DIRECT_get_values = 14,
    DIRECT_CALL_COUNT,
};

_Static_assert(DIRECT_CALL_COUNT <= 64, "each call needs a bit in the hello");

struct direct_range {
    uint64_t lease_id, allocation_id, offset, size_bytes;
};

/* A larger request goes through gRPC. */
#define MAX_DIRECT_REQUEST_BYTES (MAX_BATCH_ITEMS * sizeof(struct direct_range))

/* The cache's calls may have more. */
static inline uint64_t direct_request_limit(unsigned call)
{
    return call >= DIRECT_find_keys && call <= DIRECT_get_values ? MAX_CACHE_REQUEST_BYTES
                                                                 : MAX_DIRECT_REQUEST_BYTES;
}

/* ---- Frames ---- */

enum frame_kind {
    FRAME_CALL = 1,
    FRAME_DATA,
    FRAME_ANSWER,
    FRAME_USE_RING, /* Only as the client's first. All later frames, both ways, go by the ring. */
    /* More of a Write has arrived. Buffers on the way may keep the client from seeing that. */
    FRAME_PROGRESS,
};

enum {
    FRAME_IS_LAST = 1, /* Of a Write's DATA. */
    FRAME_IS_PART = 2, /* Of a CALL: a part of a copy that another call counts in the statistics. */
    FRAME_WANTS_PROGRESS = 4, /* Of a Write's CALL. */
};

struct frame {
    uint8_t kind;
    uint8_t code; /* A CALL's direct_call, or an ANSWER's status. */
    uint16_t flags;
    uint32_t size;              /* Of the bytes that follow. In a DATA, at most PIECE_BYTES. */
    uint64_t session_id, epoch; /* A CALL's. Both are 0 outside a session. */
};

_Static_assert(sizeof(struct hello) == 32 && sizeof(struct frame) == 24, "they have no padding");
