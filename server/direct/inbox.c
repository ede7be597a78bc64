#include "server/direct/inbox.h"

#include <sys/eventfd.h>

static _Thread_local const struct peer *peer_in_turn;

bool inbox_init(struct inbox *inbox)
{
    uv_mutex_init(&inbox->lock);
    TAILQ_INIT(&inbox->peers);
    inbox->wake_signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    return inbox->wake_signal >= 0;
}

void inbox_destroy(struct inbox *inbox)
{
    INVARIANT(TAILQ_EMPTY(&inbox->peers));
    if (inbox->wake_signal >= 0)
        close(inbox->wake_signal);
    uv_mutex_destroy(&inbox->lock);
}

void inbox_wake(struct inbox *inbox)
{
    (void)eventfd_write(inbox->wake_signal, 1);
}

/* The loop takes the lock before it frees a peer, so the peer lasts for as long as this has it. */
static void add(struct peer *peer, bool is_signal)
{
    struct inbox *inbox = peer->inbox;
    uv_mutex_lock(&inbox->lock);
    bool was_empty = TAILQ_EMPTY(&inbox->peers);
    if (!peer->is_in_inbox)
        TAILQ_INSERT_TAIL(&inbox->peers, peer, in_inbox);
    peer->is_in_inbox = true;
    if (is_signal)
        peer->is_signalled = true;
    uv_mutex_unlock(&inbox->lock);
    if (was_empty)
        inbox_wake(inbox);
}

void inbox_add(struct peer *peer)
{
    add(peer, false);
}

void inbox_signal(struct peer *peer)
{
    if (peer == peer_in_turn)
        atomic_store_explicit(&peer->is_signalled, true, memory_order_relaxed);
    else
        add(peer, true);
}

static void remove_peer(struct peer *peer)
{
    INVARIANT(holds_mutex(&peer->inbox->lock));
    if (peer->is_in_inbox)
        TAILQ_REMOVE(&peer->inbox->peers, peer, in_inbox);
    peer->is_in_inbox = false;
}

struct peer *inbox_take(struct inbox *inbox)
{
    uv_mutex_lock(&inbox->lock);
    struct peer *peer = TAILQ_FIRST(&inbox->peers);
    if (peer)
        remove_peer(peer);
    uv_mutex_unlock(&inbox->lock);
    return peer;
}

void inbox_forget(struct peer *peer)
{
    uv_mutex_lock(&peer->inbox->lock);
    remove_peer(peer);
    uv_mutex_unlock(&peer->inbox->lock);
}

void inbox_begin_turn(struct peer *peer)
{
    peer_in_turn = peer;
}

void inbox_end_turn(void)
{
    peer_in_turn = NULL;
}
