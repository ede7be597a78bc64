/* What the files of the direct adapter share: a peer is one connection, with its one call.
 *
 * From the lowest up, each file uses only those before it:
 *
 *   inbox.h   how other threads get a loop to look at a peer
 *   calls.h   a call's admission, its session and its end
 *   hello.h   a peer's identity and its ring
 *   copies.h  the DATA frames of a Write and a Read
 *   turn.h    a peer's steps from one phase to the next
 *   loop.h    a thread that gives its peers their turns
 *   direct.h  the loops, for the daemon */
#pragma once

#include "common/rpc/direct/link.h"
#include "common/rpc/direct/protocol.h"
#include "common/rpc/listener/connection_table.h"
#include "server/base/fair_queue.h"
#include "server/node/flows.h"

/* What all loops share. */
struct direct_context {
    struct node *node;
    struct rpc_connections *counters;
    void (*report_connection)(const char *event, const char *reason, const char *peer);
    bool may_spin;
    _Atomic uint64_t review_count;  /* It grows with each reload. */
    _Atomic uint64_t stop_deadline; /* 0 until the daemon stops. */
};

/* What a peer waits for. */
enum phase {
    PHASE_HELLO,
    PHASE_TOKEN,
    PHASE_IDLE,     /* A CALL frame. */
    PHASE_REQUEST,  /* The bytes that follow that. */
    PHASE_RUNNING,  /* The operation, to finish the call. */
    PHASE_WRITING,  /* DATA frames to come, or the device. */
    PHASE_READING,  /* DATA frames to go, or the device. */
    PHASE_ANSWER,   /* The ANSWER to go. */
    PHASE_SKIPPING, /* The DATA frames of a Write that has been answered. */
};

/* The bytes of a reply. A session may keep them after the call. */
struct answer {
    _Atomic unsigned references;
    size_t size;
    uint8_t *bytes; /* From malloc. */
};

/* All zero between calls. */
struct call {
    struct caller caller;
    uint64_t arrived_at, told_progress_at;
    bool is_admitted;
    struct session *session;
    gpupool_error *refusal; /* Why it was cut off, which becomes its status. */

    /* The operation's, on any thread, until it signals the inbox. */
    void *request;
    _Atomic uint64_t *counted_in;
    gpupool_error *error;
    struct answer *answer; /* Made before the operation runs. NULL if the call was refused. */
};

struct peer {
    /* Fixed from the start, or from the hello. */
    struct direct_context *context;
    struct inbox *inbox;
    struct connection_table *table;
    struct connection *connection;
    struct tenant *tenant; /* NULL until the hello has shown one. */
    size_t authorization_bytes;

    /* For any thread. */
    _Atomic bool is_cancelled; /* Its call is. */
    _Atomic bool is_signalled; /* The operation or the device has done what the peer waits for. */

    /* Under the inbox's lock. */
    bool is_in_inbox;
    TAILQ_ENTRY(peer) in_inbox;

    /* For loop.c. The rest is for that loop's thread too. */
    LIST_ENTRY(peer) in_loop, in_awake;
    struct fair_queue_item in_queue;
    bool is_listed, is_queued;
    bool is_awake; /* The loop watches its ring, so the client need not wake it. */
    bool has_socket_input, is_closed;
    uint64_t last_turn_at;
    unsigned quiet_ticks, withdrawn_ticks;

    enum phase phase;
    bool is_gone;        /* It has hung up, or is to be hung up on. Its call still has to end. */
    bool is_withdrawn;   /* Its credentials are no longer those of its tenant. */
    bool has_progressed; /* Since the last tick. */
    uint64_t review_count;
    struct ring offered_ring; /* From the hello until the first frame. */
    bool is_charged_ring;

    struct hello hello;
    struct frame frame; /* The CALL. */
    struct frame data;  /* The latest DATA. Its size is what is left of it. */
    struct frame answer;
    uint8_t *request_bytes;      /* From malloc, until the call starts. */
    struct byte_cursor incoming; /* What is missing of the hello, a header or the request. */
    struct byte_cursor outgoing_progress, outgoing_header, outgoing_body;
    struct call call;
    struct flow flow;
    struct value_stream values;

    char authorization[sizeof BEARER + MAX_TOKEN_BYTES];
    struct link link;
};

/* Whether DATA frames follow its CALL, and whether they go either way. */
static inline bool call_sends_data(const struct frame *call)
{
    return call->code == DIRECT_write || call->code == DIRECT_put_values;
}

static inline bool call_is_copy(const struct frame *call)
{
    return call_sends_data(call) || call->code == DIRECT_read || call->code == DIRECT_get_values;
}

/* Each moves what it can of those bytes, and is true once none are left. */

static inline bool peer_receive(struct peer *peer)
{
    struct byte_cursor *rest = &peer->incoming;
    if (rest->size > 0)
        cursor_advance(rest, link_receive(&peer->link, rest->bytes, rest->size));
    return rest->size == 0;
}

static inline bool peer_send(struct peer *peer, struct byte_cursor *rest, bool is_last)
{
    if (rest->size > 0)
        cursor_advance(rest, link_send(&peer->link, rest->bytes, rest->size, is_last));
    return rest->size == 0;
}

static inline void peer_expect(struct peer *peer, enum phase phase, void *target, size_t size)
{
    peer->phase = phase;
    peer->incoming = (struct byte_cursor){target, size};
}

static inline void peer_note_refusal(const struct peer *peer, const char *reason)
{
    peer->context->counters->refused++;
    peer->context->report_connection("connection_refused", reason, peer->connection->peer);
}

/* For a peer that has broken the protocol, after which none of its bytes can be understood. */
static inline void peer_reject(struct peer *peer, const char *reason)
{
    peer->is_gone = true;
    peer->context->counters->bad_frames++;
    peer->context->report_connection("bad_frame", reason, peer->connection->peer);
}

/* What has come of one step. */
enum step_result {
    STEP_WAITS, /* For the connection, or for a signal. */
    STEP_GOES_ON,
    STEP_YIELDS, /* It could go on, but has done enough for one turn. */
};
