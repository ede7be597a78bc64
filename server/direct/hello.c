#include "server/direct/hello.h"

#include "common/packet.h"
#include "server/direct/calls.h"
#include "server/node/admission.h"

static const char magic[sizeof(struct hello){0}.magic] = DIRECT_MAGIC;

enum step_result hello_receive(struct peer *peer)
{
    if (!peer_receive(peer))
        return STEP_WAITS;
    size_t token_bytes = peer->hello.token_bytes;
    if (memcmp(peer->hello.magic, magic, sizeof magic) != 0 || token_bytes > MAX_TOKEN_BYTES) {
        peer_reject(peer, "its hello is not of this version of the protocol");
        return STEP_GOES_ON;
    }
    char *token = stpcpy(peer->authorization, BEARER);
    peer->authorization_bytes = token_bytes ? strlen(BEARER) + token_bytes : 0;
    peer_expect(peer, PHASE_TOKEN, token, token_bytes);
    return STEP_GOES_ON;
}

static struct tenant *find_tenant(struct peer *peer)
{
    struct caller caller = peer_as_caller(peer);
    return admission_find_tenant(&caller);
}

/* False if it has no tenant, or that has no room for it. */
static bool join_tenant(struct peer *peer)
{
    struct tenant *tenant = find_tenant(peer);
    /* Whoever guesses tokens need not go on to gRPC, which would log the refusal. */
    if (!tenant && peer->authorization_bytes > 0)
        peer_note_refusal(peer, "its token is not accepted");
    if (!tenant || !tenant_charge(&tenant->direct_connections, 1, MAX_DIRECT_CONNECTIONS))
        return false;
    peer->tenant = tenant;
    return connection_table_assign_spare(peer->table, peer->connection, tenant);
}

static void uncharge_ring(struct peer *peer)
{
    if (!peer->is_charged_ring)
        return;
    peer->is_charged_ring = false;
    SUBTRACT(peer->tenant->rings, 1);
    SUBTRACT(peer->context->counters->rings, 1);
}

/* Sends the hello with a ring's descriptor. False if the peer must stay on its socket. */
static bool offer_ring(struct peer *peer, struct hello answer)
{
    int socket = peer->connection->fd;
    if (!(peer->hello.flags & HELLO_WITH_RING) || !peer->connection->is_unix ||
        !tenant_charge(&peer->tenant->rings, 1, MAX_RINGS))
        return false;
    peer->is_charged_ring = true;
    peer->context->counters->rings++;

    answer.flags = HELLO_WITH_RING;
    int descriptor = ring_create(&peer->offered_ring, socket);
    bool is_sent = descriptor >= 0 && packet_send(socket, &answer, sizeof answer, descriptor);
    if (descriptor >= 0)
        close(descriptor);
    if (!is_sent) {
        ring_close(&peer->offered_ring);
        uncharge_ring(peer);
    }
    return is_sent;
}

enum step_result hello_answer(struct peer *peer)
{
    if (!peer_receive(peer))
        return STEP_WAITS;
    struct hello answer = {.magic = DIRECT_MAGIC};
    if (join_tenant(peer))
        answer.calls = calls_served();
    if (!answer.calls || !offer_ring(peer, answer)) {
        /* Nothing has been sent on this socket yet, so it has room. */
        (void)link_send(&peer->link, &answer, sizeof answer, true);
        if (!link_flush(&peer->link) || !answer.calls)
            peer->is_gone = true;
    }
    if (peer->link.tls.session && !peer->is_gone)
        tls_end_read_ahead(&peer->link.tls);
    peer_expect(peer, PHASE_IDLE, &peer->frame, sizeof peer->frame);
    return STEP_GOES_ON;
}

/* Or a client could keep memory that the daemon has touched, and that counts as the daemon's. But a
 * daemon that stops lets the client read its last answer. */
static void take_back(struct peer *peer, struct ring *ring)
{
    if (ring->memory && !peer->context->stop_deadline)
        ring_revoke(ring);
    ring_close(ring);
}

void hello_settle_ring(struct peer *peer)
{
    INVARIANT(peer->offered_ring.memory);
    if (peer->frame.kind == FRAME_USE_RING) {
        link_use_ring(&peer->link, peer->offered_ring);
        peer->offered_ring = (struct ring){0};
    } else {
        take_back(peer, &peer->offered_ring);
        uncharge_ring(peer);
    }
}

bool hello_still_holds(struct peer *peer)
{
    return find_tenant(peer) == peer->tenant;
}

void hello_undo(struct peer *peer)
{
    take_back(peer, &peer->offered_ring);
    take_back(peer, &peer->link.ring);
    uncharge_ring(peer);
    if (peer->tenant)
        SUBTRACT(peer->tenant->direct_connections, 1);
    explicit_bzero(peer->authorization, sizeof peer->authorization);
}
