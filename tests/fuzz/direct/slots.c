#include "tests/fuzz/direct/slots.h"

#include <poll.h>
#include <sys/epoll.h>
#include <sys/eventfd.h>
#include <sys/socket.h>

#include "server/direct/inbox.h"
#include "server/direct/turn.h"

enum { MAX_SLOTS = 4, DESCRIPTOR_ROOM = 1000, PATIENCE_MS = 60000 };

static struct state {
    struct rpc_connections counters;
    struct rpc_server_config config;
    struct connection_table table;
    struct direct_context context;
    struct inbox inbox;
    struct interrupter interrupter; /* It has no timer. */
    int epoll;
    struct slot *slots[MAX_SLOTS];
    size_t slot_count;
    uint64_t report_count;
} state;

static void report_connection(const char *event, const char *reason, const char *peer)
{
    bool is_known = strcmp(event, "bad_frame") == 0 || strcmp(event, "connection_refused") == 0;
    REQUIRE_OF(event, is_known && *reason && *peer);
    state.report_count++;
}

void slots_open(void)
{
    state = (struct state){
        .config = {.connections = &state.counters, .report_connection = report_connection},
        .context = {.node = &rig.node,
                    .counters = &state.counters,
                    .report_connection = report_connection},
        .epoll = epoll_create1(EPOLL_CLOEXEC)};
    REQUIRE(state.epoll >= 0 && inbox_init(&state.inbox));
    connection_table_init(&state.table, &state.config, 1);
    state.table.descriptor_room = DESCRIPTOR_ROOM;
}

void slots_close(void)
{
    const struct rpc_connections *left = &state.counters;
    REQUIRE(!left->open && !left->open_direct && !left->rings);
    REQUIRE(left->bad_frames + left->refused == state.report_count);
    connection_table_destroy(&state.table);
    inbox_destroy(&state.inbox);
    close(state.epoll);
}

static void remember(struct slot *slot)
{
    for (size_t i = 0; i < state.slot_count; i++)
        if (state.slots[i] == slot)
            return;
    REQUIRE(state.slot_count < MAX_SLOTS);
    state.slots[state.slot_count++] = slot;
}

int slot_connect(struct slot *slot, bool is_unix, bool has_small_buffer)
{
    int ends[2];
    REQUIRE(!slot->peer && socketpair(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK, 0, ends) == 0);
    if (has_small_buffer)
        socket_set_option(ends[0], SOL_SOCKET, SO_SNDBUF, 1);
    struct connection *connection = connection_new(ends[0], "socketpair", 0);
    REQUIRE(connection);
    connection->is_unix = is_unix;
    connection->is_direct = true;
    connection_table_add(&state.table, connection);
    struct connection_list ready = TAILQ_HEAD_INITIALIZER(ready);
    TAILQ_INSERT_TAIL(&ready, connection, in_ready);
    REQUIRE(connection_table_choose_next(&state.table, &ready) == connection);

    *slot = (struct slot){.peer = peer_new(&state.context, &state.inbox, &state.table, connection),
                          .is_due = true};
    REQUIRE(slot->peer);
    remember(slot);
    peer_start(slot->peer, &state.interrupter);
    struct epoll_event event = {EPOLLET | EPOLLIN | EPOLLOUT | EPOLLRDHUP, {.ptr = slot}};
    REQUIRE(epoll_ctl(state.epoll, EPOLL_CTL_ADD, ends[0], &event) == 0);
    return ends[1];
}

/* ---- Reasons for a turn ---- */

static void empty_inbox(void)
{
    eventfd_t unused;
    (void)eventfd_read(state.inbox.wake_signal, &unused);
    for (struct peer *peer = inbox_take(&state.inbox); peer; peer = inbox_take(&state.inbox))
        for (size_t i = 0; i < state.slot_count; i++)
            if (state.slots[i]->peer == peer)
                state.slots[i]->is_due = true;
}

static void poll_sockets(void)
{
    struct epoll_event events[MAX_SLOTS];
    int count = epoll_wait(state.epoll, events, MAX_SLOTS, 0);
    for (int i = 0; i < count; i++) {
        struct slot *slot = events[i].data.ptr;
        slot->is_due = true;
        if (events[i].events & (EPOLLRDHUP | EPOLLHUP | EPOLLERR))
            slot->peer->is_gone = true;
        else if (events[i].events & EPOLLIN)
            link_note_input(&slot->peer->link);
    }
}

static bool has_ready_ring(struct peer *peer)
{
    return link_has_ring(&peer->link) && !peer->is_gone && peer_is_ring_ready(peer);
}

static void make_all_due(void)
{
    for (size_t i = 0; i < state.slot_count; i++)
        state.slots[i]->is_due = true;
}

void slots_note_reload(void)
{
    state.context.review_count++;
    make_all_due();
}

void slots_begin_stop(void)
{
    state.context.stop_deadline = UINT64_MAX;
    make_all_due();
}

/* ---- Memory ---- */

/* Counts down to the one that fails, on any thread. */
static _Atomic int64_t mallocs_left;

static bool must_fail(void)
{
    return mallocs_left > 0 && --mallocs_left == 0;
}

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
void *__real_malloc(size_t size), *__wrap_malloc(size_t size);
void *__real_calloc(size_t count, size_t size), *__wrap_calloc(size_t count, size_t size);
void *__real_realloc(void *old, size_t size), *__wrap_realloc(void *old, size_t size);

void *__wrap_malloc(size_t size)
{
    return must_fail() ? NULL : __real_malloc(size);
}

void *__wrap_calloc(size_t count, size_t size)
{
    return must_fail() ? NULL : __real_calloc(count, size);
}

void *__wrap_realloc(void *old, size_t size)
{
    return must_fail() ? NULL : __real_realloc(old, size);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

/* ---- A turn ---- */

static void await_operation(const struct peer *peer)
{
    while (peer_waits_for_operation(peer) && !peer->is_signalled) {
        REQUIRE(poll(&(struct pollfd){state.inbox.wake_signal, POLLIN, 0}, 1, PATIENCE_MS) != 0);
        empty_inbox();
    }
}

static void let_go(struct slot *slot)
{
    if (!slot->peer->is_closed)
        peer_close(slot->peer);
    if (peer_has_call(slot->peer))
        return;
    peer_free(slot->peer);
    slot->peer = NULL;
}

bool slot_take_turn(struct slot *slot)
{
    empty_inbox();
    poll_sockets();
    struct peer *peer = slot->peer;
    if (!peer || !(slot->is_due || has_ready_ring(peer)))
        return false;
    mallocs_left = (int64_t)slot->failing_malloc;
    slot->is_due = peer_take_turn(peer) == STEP_YIELDS;
    REQUIRE(!node_has_device_locked(&rig.node));
    await_operation(peer);
    int64_t left = atomic_exchange(&mallocs_left, 0);
    slot->has_lacked_memory |= slot->failing_malloc && left <= 0;
    slot->failing_malloc = left > 0 ? (size_t)left : 0;
    if (peer->is_gone)
        let_go(slot);
    rig_poll_calls();
    return true;
}

bool slots_are_stopping(void)
{
    return state.context.stop_deadline != 0;
}
