/* Two tenants' rings. A client misbehaves by scribbling on the signs and the bytes of its own:
 * between the daemon's turns, between two uses of the ring within a turn, or all the time from
 * another thread. */
#include <pthread.h>

#include "tests/fuzz/direct/client.h"

enum { MAX_SCRIBBLES = 16, MAX_TURNS = 8 };

struct scribble {
    enum { WRITTEN, BYTE, READ, ASLEEP, DAEMONS_SIGNS, REVOKED, DAEMONS_BYTE, PLACE_COUNT } place;
    uint64_t number; /* For a sign, its value. For a byte, its position. */
    uint8_t byte;
};

static struct {
    struct ring_memory *memory;
    struct scribble items[MAX_SCRIBBLES];
    size_t count, next;
    const struct ring *ambushed; /* Each use of this one is followed by the next scribble. */
    _Atomic bool has_begun, should_end;
} plan;

/* Near a position that one side has reached, or near the edge of what is possible from there. */
static uint64_t take_position(const struct ring *own, const struct ring *daemons,
                              struct input *input)
{
    const uint64_t bases[] = {daemons->read, own->written, daemons->written, own->read, 0};
    static const uint64_t leaps[] = {0,        RING_BYTES,        -RING_BYTES,
                                     64 * KIB, UINT64_C(1) << 32, UINT64_C(1) << 63};
    uint64_t position = TAKE_ONE_OF(input, bases);
    position += TAKE_ONE_OF(input, leaps);
    return position + (uint64_t)(int8_t)take_byte(input);
}

static void make_plan(struct client *client, struct input *input)
{
    plan.memory = client->link.ring.memory;
    plan.next = 0;
    for (plan.count = 0; plan.count == 0 || (input->left && plan.count < MAX_SCRIBBLES);) {
        struct scribble *next = &plan.items[plan.count++];
        next->place = take_byte(input) % PLACE_COUNT;
        next->number = take_position(&client->link.ring, &client->slot.peer->link.ring, input);
        next->byte = take_byte(input);
        /* The others only change what the daemon receives. */
        client->is_deaf |= next->place != WRITTEN && next->place != BYTE && next->place != ASLEEP;
    }
}

static void scribble_next(void)
{
    const struct scribble *next = &plan.items[plan.next++ % plan.count];
    struct ring_signs *own = &plan.memory->signs[RING_CLIENT];
    struct ring_signs *daemons = &plan.memory->signs[RING_DAEMON];
    switch (next->place) {
    case WRITTEN:
        own->written = next->number;
        break;
    case READ:
        own->read = next->number;
        break;
    case ASLEEP:
        own->is_asleep = next->byte;
        daemons->is_asleep = next->byte >> 4;
        break;
    case DAEMONS_SIGNS:
        daemons->written = next->number;
        daemons->read = next->number;
        break;
    case REVOKED:
        plan.memory->is_revoked = next->byte;
        break;
    default:
        plan.memory
            ->queues[next->place == BYTE ? RING_CLIENT : RING_DAEMON][next->number % RING_BYTES] =
            next->byte;
    }
}

/* ---- Within a turn ---- */

/* NOLINTBEGIN(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp): the linker's names. */
__typeof__(ring_receive) __real_ring_receive, __wrap_ring_receive;
__typeof__(ring_send) __real_ring_send, __wrap_ring_send;

static size_t after_use(const struct ring *ring, size_t moved_bytes, size_t size)
{
    REQUIRE(moved_bytes <= size);
    if (ring == plan.ambushed)
        scribble_next();
    return moved_bytes;
}

size_t __wrap_ring_receive(struct ring *ring, void *target, size_t size)
{
    return after_use(ring, __real_ring_receive(ring, target, size), size);
}

size_t __wrap_ring_send(struct ring *ring, const void *source, size_t size)
{
    return after_use(ring, __real_ring_send(ring, source, size), size);
}
/* NOLINTEND(bugprone-reserved-identifier,cert-dcl37-c,cert-dcl51-cpp) */

static void *scribble_until_ended(void *unused)
{
    plan.has_begun = true;
    while (!plan.should_end)
        scribble_next();
    return unused;
}

static void give_turns(struct client *client)
{
    for (size_t i = 0; i < MAX_TURNS; i++)
        (void)slot_take_turn(&client->slot);
}

static void give_turns_beside_scribbler(struct client *client)
{
    pthread_t thread;
    plan.has_begun = false;
    plan.should_end = false;
    REQUIRE(pthread_create(&thread, NULL, scribble_until_ended, NULL) == 0);
    while (!plan.has_begun)
        sched_yield();
    give_turns(client);
    plan.should_end = true;
    REQUIRE(pthread_join(thread, NULL) == 0);
}

static void misbehave(struct client *client, struct input *input)
{
    if (!link_has_ring(&client->link))
        return;
    uint8_t manner = take_byte(input);
    if (manner & 1)
        (void)client_send(client, SIZE_MAX);
    make_plan(client, input);
    if (manner >= 224) {
        give_turns_beside_scribbler(client);
    } else if (manner >= 112) {
        plan.ambushed = &client->slot.peer->link.ring;
        give_turns(client);
        plan.ambushed = NULL;
    } else {
        while (plan.next < plan.count)
            scribble_next();
    }
    /* A client can look anywhere in the memory, whatever the signs say. */
    secrets_require_none_but(client->estate.owner, plan.memory->queues[RING_DAEMON], RING_BYTES);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    game_play(&(struct game){.prefers_ring = true, .misbehave = misbehave},
              (struct input){data, size});
    return 0;
}
