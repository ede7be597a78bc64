/* Any frame from the daemon must be well-formed. An honest client's must also be what its call
 * called for, and then its model follows. */
#include <stdlib.h>

#include "common/rpc/direct/flat_stats.h"
#include "tests/fuzz/direct/values.h"

static bool changes_bytes(const struct open_call *call)
{
    return call->code == DIRECT_write || call->code == DIRECT_fill || call->code == DIRECT_copy;
}

static void forget_call(struct client *client)
{
    queue_clear(&client->call.bytes);
    client->call = (struct open_call){0};
}

void client_accept_effects(struct client *client)
{
    struct open_call *call = &client->call;
    if (changes_bytes(call) && !call->is_over && !call->must_fail)
        for (const struct target *at = call->targets; at < call->targets + call->target_count; at++)
            holding_accept(at->holding, at->offset, at->size_bytes);
    call->is_over = true;
}

void client_give_up_call(struct client *client)
{
    client_accept_effects(client);
    forget_call(client);
}

/* ---- The end of a call ---- */

static void follow_bytes(const struct open_call *call)
{
    size_t done = 0;
    for (const struct target *at = call->targets; at < call->targets + call->target_count; at++) {
        uint8_t *modelled = at->holding->bytes + at->offset;
        REQUIRE(done + at->size_bytes <= call->bytes.end);
        if (at->size_bytes == 0)
            continue;
        if (changes_bytes(call))
            memcpy(modelled, call->bytes.bytes + done, at->size_bytes);
        else if (at->holding->presence == BLOCK_IS_THERE)
            REQUIRE(memcmp(modelled, call->bytes.bytes + done, at->size_bytes) == 0);
        done += at->size_bytes;
    }
    REQUIRE(done == call->bytes.end);
}

/* For wire_free. NULL for a call whose reply is no message. */
static void *unpack_reply(enum direct_call code, struct input body)
{
#define REPLY_TYPE(number, rpc) [number] = PB_TYPE(rpc##_response),
    static const ProtobufCMessageDescriptor *const types[DIRECT_CALL_COUNT] = {
        [DIRECT_write] = PB_TYPE(write_response),
        [DIRECT_put_values] = PB_TYPE(put_values_response),
        [DIRECT_get_values] = PB_TYPE(get_values_response),
        DIRECT_RPCS(REPLY_TYPE)};
    void *reply = NULL;
    if (types[code])
        REQUIRE_OK(wire_unpack_flat(body.bytes, body.left, types[code], &reply));
    else
        REQUIRE(body.left == (code == DIRECT_flat_stats ? sizeof(struct flat_stats) : 0));
    return reply;
}

static void follow_success(struct client *client, struct input body)
{
    const struct open_call *call = &client->call;
    const struct target *first = &call->targets[0];
    void *reply = unpack_reply(call->code, body);
    if (call->code == DIRECT_write)
        REQUIRE(((PbWriteResponse *)reply)->written_bytes == call->bytes.end);
    if (changes_bytes(call) || call->code == DIRECT_read)
        follow_bytes(call);
    if (call->code == DIRECT_free)
        first->holding->presence = BLOCK_IS_GONE;
    if (call->code == DIRECT_allocate) {
        const PbAllocateResponse *made = reply;
        REQUIRE(made->n_allocation_ids == 1);
        /* Unless its lease has been released since. */
        if (first->holding->presence != BLOCK_IS_GONE)
            holding_replace(first->holding, made->allocation_ids[0], first->size_bytes);
    }
    values_follow_reply(client, reply);
    wire_free(reply);
}

static void follow_failure(struct client *client, enum status status, const char *message)
{
    const struct open_call *call = &client->call;
    if (status == STATUS_OUT_OF_HOST_MEMORY && client->slot.has_lacked_memory)
        REQUIRE(tenant_of(client->estate.owner)->allocations <= call->allocation_count);
    else
        REQUIRE_OF(message, call->may_fail || call->must_fail);
    client_accept_effects(client);
}

/* ---- Frames ---- */

static void take_answer(struct client *client, enum status status, struct input body)
{
    struct open_call *call = &client->call;
    char *text = input_text(body);
    if (status != STATUS_OK) {
        REQUIRE_OF(text, status > STATUS_UNKNOWN && status < STATUS_COUNT);
        REQUIRE_OF(text, status != STATUS_INTERNAL);
        REQUIRE_OF(text, *text && strlen(text) == body.left && is_utf8(text));
    }
    if (client->is_honest) {
        REQUIRE_OF(text, call->code);
        if (status == STATUS_OK) {
            REQUIRE(!call->must_fail);
            follow_success(client, body);
        } else {
            follow_failure(client, status, text);
        }
        forget_call(client);
        estate_check(&client->estate);
    }
    free(text);
}

static void take_data(struct client *client, struct input body)
{
    REQUIRE(body.left > 0);
    if (!client->is_honest)
        return;
    REQUIRE(client->call.code == DIRECT_read || client->call.code == DIRECT_get_values);
    queue_add(&client->call.bytes, body.bytes, body.left);
}

void client_take_frames(struct client *client)
{
    struct queue *received = &client->received;
    struct frame frame;
    while (received->end - received->start >= sizeof frame) {
        memcpy(&frame, received->bytes + received->start, sizeof frame);
        if (memcmp(&frame, &(struct frame){.kind = FRAME_PROGRESS}, sizeof frame) == 0) {
            received->start += sizeof frame;
            continue;
        }
        REQUIRE(frame.kind == FRAME_ANSWER || (frame.kind == FRAME_DATA && frame.code == 0));
        REQUIRE(frame.size <= (frame.kind == FRAME_DATA ? PIECE_BYTES : MAX_MESSAGE_BYTES));
        REQUIRE(!frame.flags && !frame.session_id && !frame.epoch);
        if (received->end - received->start < sizeof frame + frame.size)
            return;
        struct input body = {received->bytes + received->start + sizeof frame, frame.size};
        received->start += sizeof frame + frame.size;
        secrets_require_none_but(client->estate.owner, body.bytes, body.left);
        if (frame.kind == FRAME_DATA)
            take_data(client, body);
        else
            take_answer(client, frame.code, body);
    }
}
