/* Two tenants' direct connections, whose frames are cut at any place, with hang-ups, fences,
 * reloads and a lack of memory between the daemon's turns. A client misbehaves by sending any bytes
 * at all. */
#include "tests/fuzz/direct/client.h"

static uint32_t take_frame_size(struct input *input, size_t honest_size)
{
    static const uint32_t edges[] = {0,
                                     PIECE_BYTES,
                                     PIECE_BYTES + 1,
                                     MAX_DIRECT_REQUEST_BYTES,
                                     MAX_DIRECT_REQUEST_BYTES + sizeof(struct direct_range),
                                     UINT32_MAX};
    uint8_t choice = take_byte(input);
    return choice < 192 ? (uint32_t)honest_size : edges[choice % COUNT_OF(edges)];
}

static void queue_any_frame(struct client *client, struct input *input)
{
    struct frame frame = {.kind = take_byte(input) % (FRAME_USE_RING + 2)};
    frame.code = take_byte(input);
    frame.flags = take_byte(input);
    frame.size = take_frame_size(input, subtract_floor(input->left, 1));
    queue_add(&client->unsent, &frame, sizeof frame);
    queue_add(&client->unsent, input->bytes, input->left);
}

/* Mostly the first, among which are the header and the ids of a call that has just been made. */
static void change_unsent_bytes(struct queue *unsent, struct input *input)
{
    while (input->left && unsent->start < unsent->end) {
        uint8_t *changed = unsent->bytes + unsent->start;
        changed += take_byte(input) % (unsent->end - unsent->start);
        *changed ^= take_byte(input);
    }
}

/* So that a large frame comes to its end. */
static void queue_filler(struct queue *unsent, struct input *input)
{
    size_t size = take_size(input);
    memset(queue_extend(unsent, size), take_byte(input), size);
}

static void misbehave(struct client *client, struct input *input)
{
    struct queue *unsent = &client->unsent;
    switch (take_byte(input) % 5) {
    case 0:
        change_unsent_bytes(unsent, input);
        break;
    case 1:
        queue_any_frame(client, input);
        break;
    case 2:
        queue_add(unsent, input->bytes, input->left);
        break;
    case 3:
        unsent->end = min_u64(unsent->end, unsent->start + take_byte(input));
        break;
    default:
        queue_filler(unsent, input);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    game_play(&(struct game){.misbehave = misbehave}, (struct input){data, size});
    return 0;
}
