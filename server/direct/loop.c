#include "server/direct/loop.h"

#include <sys/epoll.h>
#include <sys/eventfd.h>

#include "server/base/time_slice.h"
#include "server/direct/turn.h"

enum { EVENTS_AT_ONCE = 128 };
/* While it has other work, or watches rings, it asks epoll for news only this often. */
#define POLL_INTERVAL_AT_WORK (200 * MICROSECOND)
#define POLL_INTERVAL_BESIDE_RINGS (10 * MICROSECOND)

/* Time limits are counted in ticks, so a pause of the daemon costs its clients just one. */
#define TICK SECOND
enum { HELLO_TICKS = HANDSHAKE_LIMIT / TICK, STALL_TICKS = STALL_LIMIT / TICK };

static void make_ready(struct loop *loop, struct peer *peer)
{
    if (peer->is_queued)
        return;
    peer->is_queued = true;
    peer->in_queue.tenant = peer->tenant;
    fair_queue_add(&loop->ready, &peer->in_queue);
}

static bool has_ready_peer(const struct loop *loop)
{
    return loop->ready.first_line != NULL;
}

/* ---- Rings ---- */

static bool watch_socket(struct loop *loop, struct peer *peer, int operation)
{
    /* Beside a ring, the socket's room is of no interest. */
    uint32_t events = EPOLLET | EPOLLIN | EPOLLRDHUP | (link_has_ring(&peer->link) ? 0 : EPOLLOUT);
    struct epoll_event event = {.events = events, .data.ptr = peer};
    return epoll_ctl(loop->epoll, operation, peer->connection->fd, &event) == 0;
}

static void set_awake(struct loop *loop, struct peer *peer, bool is_awake)
{
    if (is_awake == peer->is_awake)
        return;
    peer->is_awake = is_awake;
    ring_set_asleep(&peer->link.ring, !is_awake);
    if (is_awake)
        LIST_INSERT_HEAD(&loop->awake, peer, in_awake);
    else
        LIST_REMOVE(peer, in_awake);
}

/* It stops watching the rings that have had no turn since `idle_since`. */
static void look_at_rings(struct loop *loop, uint64_t idle_since)
{
    for (struct peer *peer = LIST_FIRST(&loop->awake), *next; peer; peer = next) {
        next = LIST_NEXT(peer, in_awake);
        if (peer->is_queued)
            continue;
        if (peer->last_turn_at < idle_since)
            set_awake(loop, peer, false);
        if (peer_is_ring_ready(peer))
            make_ready(loop, peer);
    }
}

/* ---- Events ---- */

static void welcome(struct loop *loop, struct peer *peer)
{
    peer->is_listed = true;
    LIST_INSERT_HEAD(&loop->peers, peer, in_loop);
    peer_start(peer, &loop->interrupter);
    if (!watch_socket(loop, peer, EPOLL_CTL_ADD))
        peer->is_gone = true;
}

static void make_all_ready(struct loop *loop)
{
    struct peer *peer;
    LIST_FOREACH (peer, &loop->peers, in_loop)
        make_ready(loop, peer);
}

static void empty_inbox(struct loop *loop)
{
    eventfd_t unused;
    (void)eventfd_read(loop->inbox.wake_signal, &unused);
    for (struct peer *peer = inbox_take(&loop->inbox); peer; peer = inbox_take(&loop->inbox)) {
        if (!peer->is_listed)
            welcome(loop, peer);
        make_ready(loop, peer);
    }

    /* Each peer finds out in its turn what a reload or the stop means for it. */
    uint64_t review_count = loop->context->review_count;
    bool is_stopping = loop->context->stop_deadline != 0;
    if (review_count != loop->review_count || is_stopping != loop->knows_of_stop)
        make_all_ready(loop);
    loop->review_count = review_count;
    loop->knows_of_stop = is_stopping;
}

static void poll_events(struct loop *loop, int timeout_ms)
{
    struct epoll_event events[EVENTS_AT_ONCE];
    int count = epoll_wait(loop->epoll, events, EVENTS_AT_ONCE, timeout_ms);
    loop->polled_at = loop->now;
    for (int i = 0; i < count; i++) {
        struct peer *peer = events[i].data.ptr;
        if (!peer) {
            empty_inbox(loop);
            continue;
        }
        if (events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
            peer->is_gone = true;
        if (events[i].events & EPOLLIN)
            peer->has_socket_input = true;
        make_ready(loop, peer);
    }
}

/* ---- Ticks ---- */

/* Whether it waits for a client that has begun something. */
static bool is_stalling(const struct peer *peer)
{
    bool is_between_calls = peer->phase == PHASE_IDLE && peer->incoming.size == sizeof peer->frame;
    return !is_between_calls && !peer_waits_for_operation(peer);
}

static bool is_overdue(struct loop *loop, struct peer *peer)
{
    if (!peer->tenant && peer->quiet_ticks >= HELLO_TICKS) {
        peer_note_refusal(peer, "its handshake took too long");
        return true;
    }
    /* A call that a reload has cut off has a whole tick in which to tell its client. */
    bool has_been_told = peer->withdrawn_ticks > 1;
    bool is_past_stop = loop->knows_of_stop && loop->now >= loop->context->stop_deadline;
    return peer->quiet_ticks >= STALL_TICKS || has_been_told || is_past_stop;
}

static void tick(struct loop *loop)
{
    bool needs_another = false;
    struct peer *peer;
    LIST_FOREACH (peer, &loop->peers, in_loop) {
        if (peer->is_gone)
            continue;
        if (peer->tenant && peer->has_progressed)
            connection_table_note_use(peer->table, peer->connection);
        if (is_stalling(peer) && !(peer->tenant && peer->has_progressed))
            peer->quiet_ticks++;
        else
            peer->quiet_ticks = 0;
        peer->withdrawn_ticks = peer->is_withdrawn ? peer->withdrawn_ticks + 1 : 0;
        if (is_overdue(loop, peer)) {
            peer->is_gone = true;
            make_ready(loop, peer);
        }
        peer->has_progressed = false;
        if (is_stalling(peer) || peer->is_withdrawn || loop->knows_of_stop)
            needs_another = true;
    }
    loop->tick_at = needs_another ? loop->now + TICK : 0;
}

/* ---- Turns ---- */

static void let_go(struct loop *loop, struct peer *peer)
{
    set_awake(loop, peer, false);
    if (!peer->is_closed) {
        (void)epoll_ctl(loop->epoll, EPOLL_CTL_DEL, peer->connection->fd, NULL);
        peer_close(peer);
    }
    if (peer_has_call(peer))
        return;
    LIST_REMOVE(peer, in_loop);
    peer_free(peer);
    SUBTRACT(loop->peer_count, 1);
}

static void give_turn(struct loop *loop, struct peer *peer)
{
    bool had_ring = link_has_ring(&peer->link);
    peer->is_queued = false;
    peer->last_turn_at = loop->now;
    if (peer->has_socket_input && !peer->is_gone)
        link_note_input(&peer->link);
    peer->has_socket_input = false;
    enum step_result step = peer_take_turn(peer);

    if (link_has_ring(&peer->link) && !peer->is_gone) {
        set_awake(loop, peer, true);
        if (!had_ring)
            (void)watch_socket(loop, peer, EPOLL_CTL_MOD);
    }
    if (step == STEP_YIELDS && (!peer->is_gone || peer_has_call(peer)))
        make_ready(loop, peer);
    if (peer->is_gone)
        let_go(loop, peer);
    if (!loop->tick_at)
        loop->tick_at = loop->now + TICK;
}

/* ---- The thread ---- */

static uint64_t time_between_polls(const struct loop *loop)
{
    if (has_ready_peer(loop))
        return POLL_INTERVAL_AT_WORK;
    return LIST_EMPTY(&loop->awake) ? 0 : POLL_INTERVAL_BESIDE_RINGS;
}

static bool is_done(const struct loop *loop)
{
    return loop->knows_of_stop && loop->peer_count == 0;
}

/* To end is work too, since nothing would wake the thread again. */
static bool find_work(void *state)
{
    struct loop *loop = state;
    loop->now = monotonic_ns();
    look_at_rings(loop, loop->now - SPIN_TIME);
    if (loop->now - loop->polled_at >= time_between_polls(loop))
        poll_events(loop, 0);
    return has_ready_peer(loop) || is_done(loop);
}

static void sleep_until_work(struct loop *loop)
{
    look_at_rings(loop, UINT64_MAX);
    int timeout_ms = -1;
    if (has_ready_peer(loop))
        timeout_ms = 0;
    else if (loop->tick_at)
        timeout_ms = (int)(subtract_floor(loop->tick_at, monotonic_ns()) / MILLISECOND) + 1;
    poll_events(loop, timeout_ms);
    spin_note_waking(&loop->spin);
    loop->now = monotonic_ns();
    loop->polled_at = loop->now;
}

static void run(void *argument)
{
    struct loop *loop = argument;
    (void)interrupter_open(&loop->interrupter);
    time_slice_shorten();
    while (!is_done(loop)) {
        if (has_ready_peer(loop))
            (void)find_work(loop);
        else if (!spin_until(&loop->spin, find_work, loop))
            sleep_until_work(loop);
        if (loop->tick_at && loop->now >= loop->tick_at)
            tick(loop);
        struct fair_queue_item *next = fair_queue_take(&loop->ready);
        if (next)
            give_turn(loop, CONTAINER_OF(next, struct peer, in_queue));
    }
    interrupter_close(&loop->interrupter);
}

/* ---- For other threads ---- */

void loop_destroy(struct loop *loop)
{
    INVARIANT(loop->peer_count == 0);
    if (loop->epoll >= 0)
        close(loop->epoll);
    inbox_destroy(&loop->inbox);
}

gpupool_error *loop_start(struct loop *loop, struct direct_context *context)
{
    *loop = (struct loop){.context = context,
                          .epoll = epoll_create1(EPOLL_CLOEXEC),
                          .spin.is_allowed = context->may_spin};
    struct epoll_event on_wake = {.events = EPOLLIN, .data.ptr = NULL};
    if (inbox_init(&loop->inbox) &&
        epoll_ctl(loop->epoll, EPOLL_CTL_ADD, loop->inbox.wake_signal, &on_wake) == 0 &&
        uv_thread_create(&loop->thread, run, loop) == 0)
        return NULL;
    loop_destroy(loop);
    return error_no_thread();
}

bool loop_add(struct loop *loop, struct connection_table *table, struct connection *connection)
{
    INVARIANT(!loop->context->stop_deadline);
    struct peer *peer = peer_new(loop->context, &loop->inbox, table, connection);
    if (!peer)
        return false;
    loop->peer_count++;
    inbox_add(peer);
    return true;
}

bool loop_join(struct loop *loop, uint64_t deadline)
{
    uint64_t until = wall_ns() + subtract_floor(deadline, monotonic_ns());
    struct timespec time = {(time_t)(until / SECOND), (long)(until % SECOND)};
    return pthread_timedjoin_np(loop->thread, NULL, &time) == 0;
}
