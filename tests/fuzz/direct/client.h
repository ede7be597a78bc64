/* The two clients of the direct protocol, Alice and Bob. Each is the other's victim.
 *
 * A client is honest until it breaks the protocol. Till then each of its answers, and each byte
 * that it owns, must be just what a model says. From then on its answers must still be well-formed
 * and show no secret of another's, and nothing changes for the other client. */
#pragma once

#include "tests/fuzz/direct/estate.h"
#include "tests/fuzz/direct/slots.h"

enum { CLIENT_COUNT = 2, MAX_TARGETS = 4, MAX_CALL_KEYS = 4 };

/* Bytes from malloc, of which those before `start` have been used. */
struct queue {
    uint8_t *bytes;
    size_t start, end;
};

struct target {
    struct holding *holding;
    uint64_t offset, size_bytes;
};

/* An honest client's call, until its answer. */
struct open_call {
    enum direct_call code; /* 0 if there is none. */
    uint64_t epoch;
    uint64_t allocation_count; /* Its tenant's, before it. */
    bool may_fail, must_fail;
    bool is_over; /* A fence has said so, and none of its bytes may land any more. */
    struct target targets[MAX_TARGETS]; /* What it writes or reads, allocates or frees. */
    size_t target_count;
    uint8_t keys[MAX_CALL_KEYS]; /* For a call of the cache. */
    size_t key_count;
    bool asks_for_other_sizes;
    struct queue bytes; /* What it writes, or has read. */
};

struct client {
    struct estate estate;
    struct slot slot;
    bool is_connected, is_honest;
    bool is_deaf; /* It has spoilt its ring, so what comes out of that means nothing. */
    enum standing standing;
    bool may_be_dropped; /* A reload has given the daemon a reason. */
    struct link link;
    struct queue unsent, received;
    struct open_call call;
};

extern struct client clients[CLIENT_COUNT];

/* ---- client.c: the connection ---- */

/* Gives the place for that many more bytes. */
uint8_t *queue_extend(struct queue *queue, size_t size);
void queue_add(struct queue *queue, const void *bytes, size_t size);
void queue_clear(struct queue *queue);

/* With a new estate. The daemon may refuse the hello, if the input spoils it. */
void client_connect(struct client *client, struct input *input, bool prefers_ring);
/* Hangs up, if it is connected, and requires that the daemon lets go. */
void client_disconnect(struct client *client);

/* Each gives how many bytes it moved. */
size_t client_send(struct client *client, size_t most_bytes);
size_t client_receive(struct client *client, size_t most_bytes);
/* Lets both sides work until neither can. An honest client then has its answer. */
void client_settle(struct client *client);

/* From now on it may do anything to what is its own. */
void client_turn_dishonest(struct client *client);

/* ---- calls.c: an honest client's calls ---- */

/* Queues the frames of a call, whose ranges may be wrong or another's. */
void client_compose_call(struct client *client, struct input *input);

/* ---- answers.c: what comes back ---- */

/* Checks and takes the whole frames that have been received. */
void client_take_frames(struct client *client);
/* For a call that has failed, or whose answer will not come. */
void client_give_up_call(struct client *client);
/* The call has ended in the daemon, and may have changed any of the bytes that it names. */
void client_accept_effects(struct client *client);

/* ---- steps.c: an input ---- */

struct game {
    bool prefers_ring;
    /* The target's own way to break the protocol. */
    void (*misbehave)(struct client *client, struct input *input);
};

void game_play(const struct game *game, struct input input);
