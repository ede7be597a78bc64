#include "tests/fuzz/direct/client.h"

#include <malloc.h>
#include <stdlib.h>

#include "common/packet.h"

/* Far more than any input needs, so only a peer that never stops yielding has as many. */
enum { MAX_ROUNDS = 1000000 };

struct client clients[CLIENT_COUNT];

uint8_t *queue_extend(struct queue *queue, size_t size)
{
    if (queue->start == queue->end)
        queue->start = queue->end = 0;
    /* Powers of two, so that many small additions take few copies. */
    size_t room = 64;
    while (room < queue->end + size)
        room *= 2;
    if (!queue->bytes || malloc_usable_size(queue->bytes) < room)
        REQUIRE(queue->bytes = realloc(queue->bytes, room));
    queue->end += size;
    return queue->bytes + queue->end - size;
}

void queue_add(struct queue *queue, const void *bytes, size_t size)
{
    if (size > 0)
        memcpy(queue_extend(queue, size), bytes, size);
}

void queue_clear(struct queue *queue)
{
    free(queue->bytes);
    *queue = (struct queue){0};
}

/* ---- Bytes ---- */

size_t client_send(struct client *client, size_t most_bytes)
{
    struct queue *unsent = &client->unsent;
    size_t size = min_u64(most_bytes, unsent->end - unsent->start), count = 0;
    if (size > 0)
        count = link_send(&client->link, unsent->bytes + unsent->start, size, true);
    unsent->start += count;
    (void)link_flush(&client->link);
    return count;
}

size_t client_receive(struct client *client, size_t most_bytes)
{
    static uint8_t bytes[256 * KIB];
    link_note_input(&client->link);
    size_t count = link_receive(&client->link, bytes, min_u64(most_bytes, sizeof bytes));
    secrets_require_none_but(client->estate.owner, bytes, count);
    if (!client->is_deaf) {
        queue_add(&client->received, bytes, count);
        client_take_frames(client);
    }
    return count;
}

static void run_until_quiet(struct client *client, bool receives)
{
    for (size_t round = 0;; round++) {
        REQUIRE(round < MAX_ROUNDS);
        size_t moved = client_send(client, SIZE_MAX);
        bool had_turn = slot_take_turn(&client->slot);
        if (receives)
            moved += client_receive(client, SIZE_MAX);
        bool has_buffered = client->link.out.end > 0 && client->slot.peer && client->is_honest;
        if (!moved && !had_turn && !has_buffered)
            return;
    }
}

void client_settle(struct client *client)
{
    run_until_quiet(client, true);
    if (!client->is_honest)
        return;
    if (client->slot.peer)
        REQUIRE(!client->call.code && client->unsent.start == client->unsent.end);
    else
        REQUIRE(client->may_be_dropped || client->slot.has_lacked_memory || slots_are_stopping());
}

void client_turn_dishonest(struct client *client)
{
    client->is_honest = false;
    for (size_t i = 0; i < RIG_DEVICES; i++)
        client->estate.holdings[i].presence = BLOCK_IS_UNCERTAIN;
    client_give_up_call(client);
}

/* ---- The hello ---- */

enum { AS_TCP = 1, SMALL_BUFFER = 2, OTHER_WAY = 4, PASSES_RING_UP = 8, SPOILS_HELLO = 0xE0 };

/* True if the daemon should accept it. */
static bool queue_hello(struct client *client, struct input *input, uint8_t manner, bool wants_ring)
{
    static const char filler[MAX_TOKEN_BYTES];
    const char *token = name_of(client->estate.owner);
    const struct hello right = {DIRECT_MAGIC, wants_ring ? HELLO_WITH_RING : 0,
                                (uint32_t)strlen(token), 0};
    struct hello hello = right;
    if ((manner & SPOILS_HELLO) == SPOILS_HELLO) {
        uint8_t *spoilt = (uint8_t *)&hello + take_byte(input) % sizeof hello;
        *spoilt ^= take_byte(input);
    }
    queue_add(&client->unsent, &hello, sizeof hello);
    queue_add(&client->unsent, token, strlen(token));
    if (hello.token_bytes > right.token_bytes)
        queue_add(&client->unsent, filler, sizeof filler);
    return memcmp(hello.magic, right.magic, sizeof right.magic) == 0 &&
           hello.token_bytes == right.token_bytes;
}

static void settle_ring(struct client *client, int descriptor, bool takes_it)
{
    struct ring ring;
    REQUIRE(ring_attach(&ring, client->link.socket.fd, descriptor));
    /* Either would let a client make the daemon fault, or pay for more memory. */
    REQUIRE(ftruncate(descriptor, 0) != 0 && ftruncate(descriptor, GIB) != 0);
    close(descriptor);
    if (!takes_it) {
        ring_close(&ring);
        return;
    }
    queue_add(&client->unsent, &(struct frame){.kind = FRAME_USE_RING}, sizeof(struct frame));
    REQUIRE(client_send(client, SIZE_MAX) == sizeof(struct frame));
    link_use_ring(&client->link, ring);
}

void client_connect(struct client *client, struct input *input, bool prefers_ring)
{
    uint8_t manner = take_byte(input);
    enum who who = (enum who)(client - clients);
    *client = (struct client){.is_connected = true, .is_honest = true};
    estate_open(&client->estate, who, input);
    int socket = slot_connect(&client->slot, !(manner & AS_TCP), manner & SMALL_BUFFER);
    link_open(&client->link, socket);

    bool is_right = queue_hello(client, input, manner, prefers_ring == !(manner & OTHER_WAY));
    (void)client_send(client, take_byte(input));
    (void)slot_take_turn(&client->slot);
    run_until_quiet(client, false);

    uint8_t bytes[MAX_PACKET_BYTES];
    struct hello answer = {0};
    int descriptor = -1;
    ssize_t size = packet_receive(socket, bytes, &descriptor);
    if (size > 0) {
        REQUIRE(size == sizeof answer);
        memcpy(&answer, bytes, sizeof answer);
        REQUIRE(strcmp(answer.magic, DIRECT_MAGIC) == 0 && answer.token_bytes == 0);
    }
    REQUIRE(is_right == (answer.calls != 0) && is_right == (client->slot.peer != NULL));
    REQUIRE((answer.flags == HELLO_WITH_RING) == (descriptor >= 0));
    REQUIRE(descriptor < 0 || (is_right && !(manner & AS_TCP)));
    if (descriptor >= 0)
        settle_ring(client, descriptor, !(manner & PASSES_RING_UP));
    if (!is_right)
        client_disconnect(client);
}

void client_disconnect(struct client *client)
{
    if (!client->is_connected)
        return;
    close(client->link.socket.fd);
    for (size_t round = 0; client->slot.peer; round++)
        REQUIRE(slot_take_turn(&client->slot) && round < MAX_ROUNDS);

    const struct ring_memory *memory = client->link.ring.memory;
    if (memory)
        REQUIRE(memory->is_revoked || client->is_deaf || slots_are_stopping());
    link_close(&client->link);
    client_give_up_call(client);
    estate_close(&client->estate);
    queue_clear(&client->unsent);
    queue_clear(&client->received);
    client->is_connected = false;
}
