#include "common/rpc/server/relay.h"

#include <stdlib.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

/* What a connection may move each way in one turn, and so may have in a backlog. */
enum { TURN_BYTES = 256 * KIB, STRANGER_TURN_BYTES = 4 * KIB };
/* A turn's bytes, with room for the labels that they gain. */
enum { OUT_BYTES = TURN_BYTES + 4 * KIB };
enum { EVENTS_AT_ONCE = 64, TICK_MS = 100 };

/* ---- Backlogs ---- */

static bool has_bytes(const struct backlog *backlog)
{
    return backlog->memory != NULL;
}

/* False without memory. */
static bool keep(struct backlog *backlog, struct byte_cursor rest)
{
    if (rest.size == 0)
        return true;
    INVARIANT(!has_bytes(backlog) && rest.size <= OUT_BYTES);
    backlog->memory = malloc(rest.size);
    if (!backlog->memory)
        return false;
    memcpy(backlog->memory, rest.bytes, rest.size);
    backlog->left = (struct byte_cursor){backlog->memory, rest.size};
    return true;
}

static void free_if_empty(struct backlog *backlog)
{
    if (backlog->left.size)
        return;
    free(backlog->memory);
    backlog->memory = NULL;
}

/* ---- One connection's turn. What gives a bool is false once the connection has ended. ---- */

static bool is_peer_side(const struct side *side)
{
    return side == &side->http2->peer_side;
}

static bool send_to(struct side *side, struct byte_cursor *bytes)
{
    if (is_peer_side(side))
        return connection_send(side->http2->connection, bytes);
    return socket_send(side->fd, bytes);
}

static bool flush(struct side *side)
{
    bool is_open = send_to(side, &side->unsent.left);
    free_if_empty(&side->unsent);
    return is_open;
}

static bool send_or_keep(struct side *side, struct byte_cursor bytes)
{
    INVARIANT(!has_bytes(&side->unsent)); /* Or these bytes would overtake those. */
    return send_to(side, &bytes) && keep(&side->unsent, bytes);
}

static bool has_tenant(const struct http2_connection *http2)
{
    return http2->connection->group->tenant != NULL;
}

static struct byte_cursor room_for_turn(const struct relay *relay,
                                        const struct http2_connection *http2)
{
    return (struct byte_cursor){relay->in, has_tenant(http2) ? TURN_BYTES : STRANGER_TURN_BYTES};
}

static void set_waiting(struct relay *relay, struct http2_connection *http2, bool is_waiting)
{
    if (is_waiting && !http2->is_waiting)
        TAILQ_INSERT_TAIL(&relay->waiting, http2, in_waiting);
    if (!is_waiting && http2->is_waiting)
        TAILQ_REMOVE(&relay->waiting, http2, in_waiting);
    http2->is_waiting = is_waiting;
}

/* It reads from the peer only when nothing that it read before is left. */
static bool move_to_grpc(struct relay *relay, struct http2_connection *http2)
{
    INVARIANT(!http2->is_handed_over);
    if (!flush(&http2->grpc_side))
        return false;
    if (has_bytes(&http2->grpc_side.unsent))
        return true;

    struct byte_cursor fresh = {0}, *in = &http2->unchecked.left;
    if (!has_bytes(&http2->unchecked)) {
        fresh = room_for_turn(relay, http2);
        if (!connection_receive(http2->connection, &fresh))
            return false;
        in = &fresh;
    }
    struct byte_cursor out = {relay->out, OUT_BYTES};
    bool must_wait = !frames_from_peer(&http2->frames, in, &out);
    struct byte_cursor passed = {relay->out, OUT_BYTES - out.size};

    /* One that has had some room goes behind those that have had none. */
    if (passed.size > 0)
        set_waiting(relay, http2, false);
    set_waiting(relay, http2, must_wait);
    free_if_empty(&http2->unchecked);
    return keep(&http2->unchecked, fresh) && send_or_keep(&http2->grpc_side, passed);
}

static bool move_to_peer(struct relay *relay, struct http2_connection *http2)
{
    if (!flush(&http2->peer_side))
        return false;
    if (has_bytes(&http2->peer_side.unsent))
        return true;
    struct byte_cursor fresh = room_for_turn(relay, http2);
    if (!socket_receive(http2->grpc_side.fd, &fresh))
        return false;
    frames_from_grpc(&http2->frames, fresh.bytes, fresh.size);
    return send_or_keep(&http2->peer_side, fresh);
}

static bool watch(struct relay *relay, struct side *side, int operation, uint32_t events)
{
    if (operation == EPOLL_CTL_MOD && events == side->events)
        return true;
    side->events = events;
    struct epoll_event event = {.events = events, .data.ptr = side};
    return epoll_ctl(relay->epoll, operation, side->fd, &event) == 0;
}

static bool update_watches(struct relay *relay, struct http2_connection *http2)
{
    uint32_t peer_events = 0, grpc_events = 0;
    if (has_bytes(&http2->peer_side.unsent))
        peer_events |= EPOLLOUT;
    else
        grpc_events |= EPOLLIN;

    /* gRPC's side can nearly always be written to, so to watch for that asks for another turn. */
    bool has_input = has_bytes(&http2->unchecked) || http2->connection->may_have_more;
    if (has_bytes(&http2->grpc_side.unsent) || (has_input && !http2->is_waiting))
        grpc_events |= EPOLLOUT;
    else if (http2->is_waiting)
        peer_events |= EPOLLRDHUP;
    else
        peer_events |= EPOLLIN;
    return watch(relay, &http2->peer_side, EPOLL_CTL_MOD, peer_events) &&
           watch(relay, &http2->grpc_side, EPOLL_CTL_MOD, grpc_events);
}

/* A stranger's buffers are small, and a tenant's are large enough to be fast. */
static void enlarge_buffers(struct http2_connection *http2)
{
    SSL *session = http2->connection->tls_session;
    http2->has_large_buffers = true;
    socket_set_option(http2->grpc_side.fd, SOL_SOCKET, SO_SNDBUF, PAIR_BUFFER_BYTES);
    if (session) {
        SSL_set_read_ahead(session, 1);
        SSL_set_default_read_buffer_len(session, TURN_BYTES / 2);
    }
}

static bool take_turn(struct relay *relay, struct side *side, uint32_t events)
{
    struct http2_connection *http2 = side->http2;
    bool is_peer = is_peer_side(side);
    /* When gRPC hangs up its last bytes are still passed on, unless the peer is not taking any. */
    bool has_hung_up = events & (EPOLLHUP | EPOLLRDHUP | EPOLLERR);
    if (has_hung_up && (is_peer || has_bytes(&http2->peer_side.unsent)))
        return false;
    if (!http2->has_large_buffers && has_tenant(http2))
        enlarge_buffers(http2);

    bool can_move_to_peer = events & (is_peer ? EPOLLOUT : EPOLLIN);
    bool can_move_to_grpc = events & (is_peer ? EPOLLIN : EPOLLOUT) || http2->is_waiting;
    if (can_move_to_peer && !move_to_peer(relay, http2))
        return false;
    if (can_move_to_grpc && !(events & EPOLLHUP) && !move_to_grpc(relay, http2)) {
        (void)move_to_peer(relay, http2); /* gRPC may have said why it stopped reading. */
        return false;
    }
    budget_update(http2);
    return update_watches(relay, http2);
}

/* ---- A connection's end ---- */

static void hang_up_on_peer(struct relay *relay, struct http2_connection *http2)
{
    INVARIANT(http2->state == RELAY_OPEN);
    set_waiting(relay, http2, false);
    /* To close the socket would not take it out of epoll while gRPC has a copy of it. */
    (void)watch(relay, &http2->peer_side, EPOLL_CTL_DEL, 0);
    shutdown(http2->peer_side.fd, SHUT_RDWR);
}

/* It is closed only at the end of the round, since further events of this round may name it. */
static void end_connection(struct relay *relay, struct http2_connection *http2)
{
    INVARIANT(http2->state != RELAY_ENDED);
    if (http2->state == RELAY_OPEN)
        hang_up_on_peer(relay, http2);
    http2->state = RELAY_ENDED;
    TAILQ_REMOVE(&relay->connections, http2, in_relay);
    TAILQ_INSERT_TAIL(&relay->ended, http2, in_relay);
}

/* A relayed connection counts until gRPC is done with it too. Otherwise a peer could make and leave
 * connections faster than gRPC frees them. */
static void begin_to_drain(struct relay *relay, struct http2_connection *http2)
{
    hang_up_on_peer(relay, http2);
    http2->state = RELAY_DRAINING;
    if (http2->is_handed_over || shutdown(http2->grpc_side.fd, SHUT_WR) != 0 ||
        !watch(relay, &http2->grpc_side, EPOLL_CTL_MOD, EPOLLIN))
        end_connection(relay, http2);
}

/* Drops what gRPC still sends, until it closes its end. */
static void drain(struct relay *relay, struct http2_connection *http2)
{
    struct byte_cursor room = {relay->in, TURN_BYTES};
    if (!socket_receive(http2->grpc_side.fd, &room))
        end_connection(relay, http2);
}

static void close_ended(struct relay *relay)
{
    while (!TAILQ_EMPTY(&relay->ended)) {
        struct http2_connection *http2 = TAILQ_FIRST(&relay->ended);
        INVARIANT(!http2->is_waiting);
        TAILQ_REMOVE(&relay->ended, http2, in_relay);
        budget_remove(http2);
        http2_close(http2);
    }
}

/* ---- The thread ---- */

static void handle_event(struct relay *relay, struct side *side, uint32_t events)
{
    struct http2_connection *http2 = side->http2;
    if (http2->state == RELAY_DRAINING)
        drain(relay, http2);
    else if (http2->state == RELAY_OPEN && !take_turn(relay, side, events))
        begin_to_drain(relay, http2);
}

static bool start_watching(struct relay *relay, struct http2_connection *http2)
{
    /* epoll tells of a hang-up without being asked. */
    if (http2->is_handed_over)
        return watch(relay, &http2->peer_side, EPOLL_CTL_ADD, 0);
    return watch(relay, &http2->peer_side, EPOLL_CTL_ADD, EPOLLIN) &&
           watch(relay, &http2->grpc_side, EPOLL_CTL_ADD, EPOLLIN);
}

static void take_arrivals(struct relay *relay)
{
    uv_mutex_lock(&relay->lock);
    while (!TAILQ_EMPTY(&relay->arriving)) {
        struct http2_connection *http2 = TAILQ_FIRST(&relay->arriving);
        TAILQ_REMOVE(&relay->arriving, http2, in_relay);
        TAILQ_INSERT_TAIL(&relay->connections, http2, in_relay);
        connection_take(http2->connection, &relay->interrupter);
        http2->relay_wake_signal = relay->wake_signal;
        budget_add(relay->budget, http2);
        if (!start_watching(relay, http2))
            end_connection(relay, http2);
    }
    uv_mutex_unlock(&relay->lock);
}

/* Each gets one turn, though a turn may put it at the end of the list again. */
static void retry_waiting(struct relay *relay)
{
    const struct http2_connection *last = TAILQ_LAST(&relay->waiting, http2_list);
    struct http2_connection *next = TAILQ_FIRST(&relay->waiting);
    while (next) {
        struct http2_connection *http2 = next;
        next = http2 == last ? NULL : TAILQ_NEXT(http2, in_waiting);
        handle_event(relay, &http2->peer_side, 0);
    }
}

/* gRPC keeps its answers to a peer that does not read, so that peer's frames go on counting. */
static void forget_transient_bytes(struct relay *relay)
{
    struct http2_connection *http2;
    TAILQ_FOREACH (http2, &relay->connections, in_relay) {
        if (!has_bytes(&http2->peer_side.unsent) && !has_bytes(&http2->grpc_side.unsent))
            frames_forget_transient(&http2->frames);
        budget_update(http2);
    }
}

static void run_one_round(struct relay *relay)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int wait_ms = TAILQ_EMPTY(&relay->connections) ? -1 : TICK_MS;
    int count = epoll_wait(relay->epoll, events, EVENTS_AT_ONCE, wait_ms);
    eventfd_t wakes = 0;
    for (int i = 0; i < count; i++) {
        if (events[i].data.ptr)
            handle_event(relay, events[i].data.ptr, events[i].events);
        else if (eventfd_read(relay->wake_signal, &wakes) == 0)
            take_arrivals(relay);
    }
    bool is_tick = monotonic_ns() - relay->ticked_at >= TICK_MS * MILLISECOND;
    if (is_tick) {
        relay->ticked_at = monotonic_ns();
        forget_transient_bytes(relay);
    }
    if (is_tick || wakes > 0)
        retry_waiting(relay);
    close_ended(relay);
}

static void run(void *argument)
{
    struct relay *relay = argument;
    (void)interrupter_open(&relay->interrupter);
    while (!relay->is_stopping)
        run_one_round(relay);
    take_arrivals(relay);
    while (!TAILQ_EMPTY(&relay->connections))
        end_connection(relay, TAILQ_FIRST(&relay->connections));
    close_ended(relay);
    interrupter_close(&relay->interrupter);
}

/* ---- For other threads ---- */

void relay_destroy(struct relay *relay)
{
    INVARIANT(TAILQ_EMPTY(&relay->arriving) && TAILQ_EMPTY(&relay->connections));
    close(relay->epoll);
    close(relay->wake_signal);
    free(relay->in);
    free(relay->out);
    uv_mutex_destroy(&relay->lock);
}

gpupool_error *relay_start(struct relay *relay, struct budget *budget)
{
    *relay = (struct relay){
        .budget = budget,
        .epoll = epoll_create1(EPOLL_CLOEXEC),
        .wake_signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK),
        .in = malloc(TURN_BYTES),
        .out = malloc(OUT_BYTES),
    };
    uv_mutex_init(&relay->lock);
    TAILQ_INIT(&relay->arriving);
    TAILQ_INIT(&relay->connections);
    TAILQ_INIT(&relay->waiting);
    TAILQ_INIT(&relay->ended);
    struct epoll_event on_wake = {.events = EPOLLIN, .data.ptr = NULL};
    if (!relay->in || !relay->out ||
        epoll_ctl(relay->epoll, EPOLL_CTL_ADD, relay->wake_signal, &on_wake) != 0 ||
        uv_thread_create(&relay->thread, run, relay) != 0) {
        relay_destroy(relay);
        return error_no_thread();
    }
    budget->wake_signals[budget->wake_signal_count++] = relay->wake_signal;
    return NULL;
}

void relay_add(struct relay *relay, struct http2_connection *http2)
{
    INVARIANT(!relay->is_stopping);
    uv_mutex_lock(&relay->lock);
    TAILQ_INSERT_TAIL(&relay->arriving, http2, in_relay);
    uv_mutex_unlock(&relay->lock);
    (void)eventfd_write(relay->wake_signal, 1);
}

void relay_stop(struct relay *relay)
{
    relay->is_stopping = true;
    (void)eventfd_write(relay->wake_signal, 1);
    uv_thread_join(&relay->thread);
}
