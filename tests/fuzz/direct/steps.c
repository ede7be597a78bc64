/* An input is a byte that picks the devices' kinds, and then steps.
 *
 * A step is its kind, a length and that many choices. The kind's lowest bit picks the client. So a
 * change to one step leaves the others as they were, and one without choices is an ordinary one. */
#include "tests/fuzz/direct/client.h"

enum { MAX_STEPS = 64, MAX_CHOICES = 128 };
#define NO_CHOICES (&(struct input){(const uint8_t *)"", 0})

static const struct game *game;

/* ---- The clients ---- */

static void reload(enum standing standing)
{
    struct client *alice = &clients[ALICE];
    rig_reload(standing);
    slots_note_reload();
    alice->standing = standing;
    alice->may_be_dropped |= standing == TOKEN_PASSED_ON;
    /* A call that has yet to begin is judged by the config of that time. */
    alice->call.may_fail = true;
    alice->call.must_fail = false;
}

static void reconnect(struct client *client, struct input *input)
{
    client_disconnect(client);
    if (slots_are_stopping())
        return;
    if (client->standing != IN_GOOD_STANDING)
        reload(IN_GOOD_STANDING);
    client_connect(client, input, game->prefers_ring);
}

static void begin_call(struct client *client, struct input *input)
{
    if (client->call.code)
        client_settle(client);
    if (client->call.code)
        client_disconnect(client);
    else
        client_compose_call(client, input);
}

static void make_call(struct client *client, struct input *input)
{
    begin_call(client, input);
    if (client->is_connected)
        client_settle(client);
}

static size_t take_count(struct input *input)
{
    size_t choice = take_byte(input);
    if (choice == 0)
        return SIZE_MAX;
    return choice < 128 ? choice : (choice - 120) * (choice - 120) * (choice - 120) / 4;
}

/* Each round sends some bytes, gives some turns, and receives some bytes. */
static void trickle(struct client *client, struct input *input)
{
    do {
        uint8_t manner = take_byte(input);
        (void)client_send(client, take_count(input));
        for (size_t turns = (manner + 1U) % 4; turns > 0; turns--)
            (void)slot_take_turn(&client->slot);
        if (manner & 4)
            (void)client_receive(client, take_count(input));
    } while (input->left);
}

static void misbehave(struct client *client, struct input *input)
{
    client_turn_dishonest(client);
    game->misbehave(client, input);
}

/* ---- What can befall a call ---- */

static void fence(struct client *client, bool waits)
{
    struct open_call *call = &client->call;
    uint64_t epoch = call->epoch ? call->epoch : client->estate.closed_epoch + 1;
    int outcome = estate_fence(&client->estate, epoch, waits);
    if (!call->epoch)
        return;
    call->may_fail = true;
    if (outcome == CALL_OUTCOME(SUCCEEDED) || outcome == CALL_OUTCOME(FAILED))
        client_accept_effects(client);
    call->must_fail |= outcome == CALL_OUTCOME(FAILED);
}

static void lose_lease(struct client *client, struct holding *holding)
{
    estate_release_lease(holding);
    client->call.may_fail = true;
}

static void stop(void)
{
    node_begin_stop(&rig.node);
    slots_begin_stop();
    for (size_t i = 0; i < CLIENT_COUNT; i++)
        clients[i].call.may_fail = true;
}

static void happen(struct client *client, struct input *input)
{
    uint8_t choice = take_byte(input);
    if (choice < 96)
        fence(client, choice % 2);
    else if (choice < 160)
        reload((enum standing)(choice % STANDING_COUNT));
    else if (choice < 208)
        lose_lease(client, &client->estate.holdings[choice % RIG_DEVICES]);
    else if (choice < 240)
        client->slot.failing_malloc = choice - 207U;
    else if (choice < 248)
        rig_check_ledger();
    else
        stop();
}

/* ---- An input ---- */

static void step(uint8_t kind, struct input *input)
{
    struct client *client = &clients[kind % CLIENT_COUNT];
    if (kind >= 232) {
        reconnect(client, input);
        return;
    }
    if (!client->is_connected || !client->slot.peer)
        reconnect(client, NO_CHOICES);
    if (!client->is_connected)
        return;
    if (kind < 48)
        make_call(client, input);
    else if (kind < 96)
        begin_call(client, input);
    else if (kind < 144)
        trickle(client, input);
    else if (kind < 160)
        client_settle(client);
    else if (kind < 200)
        misbehave(client, input);
    else
        happen(client, input);
}

/* Device 1 is like a GPU, whose bytes pass through stages. Those may be its own, or plain memory.
 */
static void choose_devices(uint8_t choice)
{
    static char staging[STAGING_BUFFERS * PIECE_BYTES];
    rig.node.devices[1]->backend->is_host_memory = false;
    rig.node.devices[1]->backend->staging = choice % 2 ? NULL : staging;
}

void game_play(const struct game *chosen, struct input input)
{
    struct estate bystanders;
    game = chosen;
    memset(clients, 0, sizeof clients);
    secrets_choose(input);
    rig_open();
    choose_devices(take_byte(&input));
    slots_open();
    estate_open(&bystanders, ADMIN, NO_CHOICES);

    for (size_t i = 0; i < MAX_STEPS && input.left; i++) {
        uint8_t kind = take_byte(&input);
        struct input choices = take_bytes(&input, take_byte(&input) % MAX_CHOICES);
        step(kind, &choices);
    }
    for (size_t i = 0; i < CLIENT_COUNT; i++)
        if (clients[i].is_connected)
            client_settle(&clients[i]);
    for (size_t i = 0; i < CLIENT_COUNT; i++)
        client_disconnect(&clients[i]);

    for (size_t i = 0; i < STAGING_BUFFERS; i++)
        REQUIRE(!rig.node.devices[1]->staging_holders[i]);
    estate_close(&bystanders);
    slots_close();
    rig_close();
}
