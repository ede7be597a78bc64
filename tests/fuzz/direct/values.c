#include "tests/fuzz/direct/values.h"

uint32_t value_size(uint8_t key)
{
    static const uint32_t large[] = {600 * KIB, MIB + 1, 2 * MIB + 100};
    static const uint32_t small[] = {5000, 1, 64, 16 * KIB - 24, 70 * KIB};
    size_t from_end = VALUE_KEYS - 1U - key;
    return from_end < COUNT_OF(large) ? large[from_end] : small[key % COUNT_OF(small)];
}

void value_append(struct queue *queue, enum who owner, uint8_t key)
{
    secrets_fill_from(owner, (uint64_t)key << 32, queue_extend(queue, value_size(key)),
                      value_size(key));
}

static bool may_be_present(const struct client *client, uint8_t key)
{
    return client->estate.put_keys >> key & 1;
}

static void follow_flags(struct client *client, const protobuf_c_boolean *flags, size_t count)
{
    const struct open_call *call = &client->call;
    REQUIRE(count == call->key_count);
    for (size_t i = 0; i < count; i++) {
        REQUIRE(!flags[i] || may_be_present(client, call->keys[i]));
        if (call->code == DIRECT_delete_keys)
            client->estate.put_keys &= ~(UINT32_C(1) << call->keys[i]);
    }
}

static bool is_broken(const PbGetValuesResponse *reply, size_t index)
{
    for (size_t i = 0; i < reply->n_broken; i++)
        if (reply->broken[i] == index)
            return true;
    return false;
}

/* Its bytes are each key's size, and then the values. */
static void follow_get(const struct client *client, const PbGetValuesResponse *reply)
{
    const struct open_call *call = &client->call;
    uint32_t sizes[MAX_CALL_KEYS] = {0};
    size_t done = call->key_count * sizeof *sizes;
    REQUIRE(call->bytes.end >= done);
    if (done)
        memcpy(sizes, call->bytes.bytes, done);
    for (size_t i = 0; i < call->key_count; done += sizes[i++]) {
        if (sizes[i] == 0)
            continue;
        REQUIRE(may_be_present(client, call->keys[i]) && !call->asks_for_other_sizes);
        REQUIRE(sizes[i] == value_size(call->keys[i]) && done + sizes[i] <= call->bytes.end);
        struct queue value = {0};
        value_append(&value, client->estate.owner, call->keys[i]);
        REQUIRE(is_broken(reply, i) ||
                memcmp(value.bytes, call->bytes.bytes + done, sizes[i]) == 0);
        queue_clear(&value);
    }
    REQUIRE(done == call->bytes.end);
}

void values_follow_reply(struct client *client, const void *reply)
{
    const PbFindKeysResponse *found = reply;
    const PbDeleteKeysResponse *deleted = reply;
    const PbPutValuesResponse *put = reply;
    if (client->call.code == DIRECT_find_keys)
        follow_flags(client, found->present, found->n_present);
    else if (client->call.code == DIRECT_delete_keys)
        follow_flags(client, deleted->deleted, deleted->n_deleted);
    else if (client->call.code == DIRECT_put_values)
        follow_flags(client, put->stored, put->n_stored);
    else if (client->call.code == DIRECT_get_values)
        follow_get(client, reply);
}
