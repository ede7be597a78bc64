/* Makes requests from an input. It goes by the descriptors, so a new RPC or field is fuzzed too. */
#include <stdlib.h>

#include "tests/fuzz/requests.h"

/* A choice is one byte. The higher it is, the odder is what it stands for. */
enum { SELDOM = 192, RARELY = 240, HARDLY_EVER = 252 };
enum { MAX_DATA_BYTES = 3 << 20 };

struct bytes {
    uint8_t *data;
    size_t size;
};

static uint8_t *extend(struct bytes *bytes, size_t size)
{
    REQUIRE(bytes->data = realloc(bytes->data, bytes->size + size + 1));
    bytes->size += size;
    return bytes->data + bytes->size - size;
}

static void put_varint(struct bytes *out, uint64_t value)
{
    for (; value >= 0x80; value >>= 7)
        *extend(out, 1) = (uint8_t)(value | 0x80);
    *extend(out, 1) = (uint8_t)value;
}

/* Gives the place for a field's bytes. */
static uint8_t *put_run(struct bytes *out, const ProtobufCFieldDescriptor *field, size_t size)
{
    put_varint(out, field->id << 3 | PROTOBUF_C_WIRE_TYPE_LENGTH_PREFIXED);
    put_varint(out, size);
    return extend(out, size);
}

static bool is(const ProtobufCFieldDescriptor *field, const char *name)
{
    return strcmp(field->name, name) == 0;
}

/* The nth newest that is the caller's, or the lease's if one is given; now and then anyone's. */
static const struct thing *pick(struct draft *draft, const struct known *known,
                                const struct thing *lease, uint8_t choice)
{
    const struct thing *fitting[MAX_KNOWN];
    size_t count = 0;
    for (size_t i = known->count; i-- > 0;) {
        const struct thing *thing = &known->items[i];
        bool is_own = lease ? thing->lease_id == lease->id : thing->owner == draft->who;
        if (choice >= SELDOM || is_own)
            fitting[count++] = thing;
    }
    if (count == 0)
        return NULL;
    return fitting[choice < SELDOM / 2 ? 0 : choice % count];
}

static uint64_t pick_lease(struct draft *draft, const ProtobufCMessageDescriptor *type,
                           const ProtobufCFieldDescriptor *field, uint8_t choice)
{
    /* A range needs one that has memory. */
    const struct thing *owned = NULL;
    if (type == PB_TYPE(range))
        owned = pick(draft, &memory.allocations, NULL, choice);
    if (owned)
        draft->lease = known_find(&memory.leases, owned->lease_id);
    else
        draft->lease = pick(draft, &memory.leases, NULL, choice);
    if (!draft->lease)
        return 0;
    if (is(field, "lease_id") && draft->lease->owner != draft->who)
        draft->names_foreign_lease = true;
    return draft->lease->id;
}

static uint64_t pick_range_size(struct draft *draft, uint8_t choice)
{
    uint64_t whole = draft->allocation ? draft->allocation->size_bytes : 0;
    uint64_t sizes[] = {whole, whole / 2, 1, 100, 0, whole + 1};
    if (!draft->range_bytes || choice >= SELDOM)
        draft->range_bytes = sizes[choice % COUNT_OF(sizes)];
    draft->total_range_bytes += draft->range_bytes;
    return draft->range_bytes;
}

static uint64_t pick_session(struct draft *draft, uint8_t choice)
{
    draft->session = (struct thing *)pick(draft, &memory.sessions, NULL, choice);
    return draft->session ? draft->session->id : 0;
}

/* The next, the latest, or one further off. */
static uint64_t pick_epoch(struct draft *draft, uint8_t choice)
{
    uint64_t closed = draft->session ? draft->session->closed_epoch : 0;
    uint64_t epochs[] = {closed + 1, closed, closed + 5, closed / 2};
    draft->epoch = epochs[choice % COUNT_OF(epochs)];
    return draft->epoch;
}

void compose_session(struct draft *draft, char *header, size_t size)
{
    uint8_t choice = take_byte(draft->input);
    if (choice >= RARELY) {
        struct input text = take_bytes(draft->input, min_u64(take_byte(draft->input), size - 1));
        memcpy(header, text.bytes, text.left);
        return;
    }
    uint64_t id = pick_session(draft, choice);
    (void)snprintf(header, size, "%" PRIu64 ".%" PRIu64, id,
                   pick_epoch(draft, take_byte(draft->input)));
}

static uint64_t pick_number(struct draft *draft, const ProtobufCMessageDescriptor *type,
                            const ProtobufCFieldDescriptor *field)
{
    static const uint64_t edges[] = {0,      UINT32_MAX, MAX_SIZE_BYTES, MAX_SIZE_BYTES + 1,
                                     MAX_ID, INT64_MAX,  UINT64_MAX,     UINT64_MAX - 255};
    static const uint64_t sizes[] = {1000,    1,       256,     4097,    200 * KIB,       MIB + 1,
                                     2 * MIB, 3 * MIB, 4 * MIB, 8 * MIB, RIG_DEVICE_BYTES};
    uint8_t choice = take_byte(draft->input);
    if (choice >= HARDLY_EVER) {
        draft->is_damaged = true;
        if (choice == UINT8_MAX)
            return take_u64(draft->input);
        return TAKE_ONE_OF(draft->input, edges);
    }
    if (is(field, "session_id"))
        return pick_session(draft, choice);
    if (is(field, "epoch"))
        return pick_epoch(draft, choice);
    if (strstr(field->name, "lease_id") || strstr(field->name, "parent_id"))
        return pick_lease(draft, type, field, choice);
    if (strstr(field->name, "allocation_id")) {
        draft->allocation = pick(draft, &memory.allocations, draft->lease, choice);
        if (!draft->allocation)
            draft->allocation = pick(draft, &memory.allocations, NULL, choice);
        return draft->allocation ? draft->allocation->id : 0;
    }
    if (type == PB_TYPE(range) && is(field, "size_bytes"))
        return pick_range_size(draft, choice);
    if (is(field, "sizes")) {
        draft->unsent_value_bytes += sizes[choice % COUNT_OF(sizes)];
        return sizes[choice % COUNT_OF(sizes)];
    }
    if (strstr(field->name, "_bytes") || is(field, "offset"))
        return sizes[choice % COUNT_OF(sizes)];
    if (is(field, "alignment"))
        return UINT64_C(1) << choice % 24;
    if (field->type == PROTOBUF_C_TYPE_BOOL)
        return choice & 1;
    if (field->type == PROTOBUF_C_TYPE_ENUM || is(field, "page_size"))
        return (choice + 3U) % 6;
    return choice + 1U;
}

static const char *usual_text(const ProtobufCFieldDescriptor *field, uint8_t choice)
{
    static const char *const symbols[] = {"gpupool.v1.LeaseService.AcquireLease",
                                          "gpupool.v1.Lease.LabelsEntry.key", "gpupool.v1.Heap",
                                          "gpupool/v1/lease.proto"};
    static const char *const words[] = {"a", "b", "liveness", "größe\n"};
    if (is(field, "device") && choice < SELDOM)
        return "0";
    if (is(field, "device"))
        return choice & 1 ? "1" : rig.node.devices[1]->backend->properties.uuid;
    if (is(field, "tenant"))
        return name_of((enum who)(choice % (STRANGER + 1)));
    if (is(field, "page_token"))
        return memory.page_token;
    if (strncmp(field->name, "file_", strlen("file_")) == 0)
        return symbols[choice % COUNT_OF(symbols)];
    return choice < SELDOM / 2 ? words[0] : words[choice % COUNT_OF(words)];
}

static void put_text(struct draft *draft, const ProtobufCFieldDescriptor *field, struct bytes *out)
{
    uint8_t choice = take_byte(draft->input);
    if (is(field, "request_id"))
        draft->has_request_id = true;
    if (choice >= HARDLY_EVER) {
        /* Long, and of a character that a limit can cut in two. */
        size_t size = (size_t)take_byte(draft->input) * 21;
        uint8_t *text = put_run(out, field, size);
        for (size_t i = 0; i < size; i++)
            text[i] = (uint8_t) "€"[i % 3];
        return;
    }
    const char *usual = usual_text(field, choice);
    struct input text = {(const uint8_t *)usual, strlen(usual)};
    if (choice >= RARELY)
        text = take_bytes(draft->input, choice - RARELY + 1U);
    memcpy(put_run(out, field, text.left), text.bytes, text.left);
}

/* All that is left of them, or half. */
static void put_values(struct draft *draft, const ProtobufCFieldDescriptor *field,
                       struct bytes *out)
{
    uint8_t choice = take_byte(draft->input);
    size_t size =
        min_u64(draft->unsent_value_bytes / (choice < SELDOM / 2 ? 1 : 2), MAX_DATA_BYTES);
    draft->unsent_value_bytes -= size;
    size += choice >= HARDLY_EVER;
    memset(put_run(out, field, size), value_byte_of(draft->who), size);
    draft->has_sent_keys = true;
}

static void put_data(struct draft *draft, const ProtobufCFieldDescriptor *field, struct bytes *out)
{
    uint8_t choice = take_byte(draft->input);
    size_t size = choice;
    if (is(field, "data") && choice < RARELY)
        size = min_u64(draft->total_range_bytes, MAX_DATA_BYTES);
    if (is(field, "keys")) {
        size = choice < RARELY ? choice % 8 + 1U : (choice - RARELY) * (MAX_CACHE_KEY_BYTES / 8U);
        draft->key_count++;
    }
    memset(put_run(out, field, size), 0xA5, size);
}

static size_t pick_count(struct draft *draft, const ProtobufCFieldDescriptor *field)
{
    /* With these, most requests would fail or do nothing. */
    static const char seldom[] = " alignment heap offset nanos tenant request_id page_token wrap "
                                 "reserve_bytes external limit_bytes parent_lease_id element_size "
                                 "possible_parent_ids free_allocation_ids writer_lease_id "
                                 "job_lease_ids ";
    char word[80];
    (void)snprintf(word, sizeof word, " %s ", field->name);
    uint8_t choice = take_byte(draft->input);
    if (draft->has_sent_keys && !is(field, "data"))
        return choice >= RARELY;
    if (is(field, "sizes") && choice < SELDOM)
        return draft->key_count;
    if (strstr(seldom, word) || field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF)
        return choice >= SELDOM;
    if (field->label == PROTOBUF_C_LABEL_REPEATED && choice >= SELDOM)
        return choice == UINT8_MAX ? MAX_LABELS + 1 : choice % 5;
    return choice < RARELY;
}

static void put_message(struct draft *draft, const ProtobufCMessageDescriptor *type,
                        struct bytes *out)
{
    for (size_t i = 0; i < type->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &type->fields[i];
        for (size_t count = pick_count(draft, field); count > 0; count--) {
            if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
                struct bytes inner = {0};
                extend(&inner, 0);
                put_message(draft, field->descriptor, &inner);
                memcpy(put_run(out, field, inner.size), inner.data, inner.size);
                free(inner.data);
            } else if (field->type == PROTOBUF_C_TYPE_STRING) {
                put_text(draft, field, out);
            } else if (type == PB_TYPE(put_values_request) && is(field, "data")) {
                put_values(draft, field, out);
            } else if (field->type == PROTOBUF_C_TYPE_BYTES) {
                put_data(draft, field, out);
            } else {
                put_varint(out, field->id << 3 | PROTOBUF_C_WIRE_TYPE_VARINT);
                put_varint(out, pick_number(draft, type, field));
            }
        }
    }
}

struct rpc_buffer compose(struct draft *draft, const ProtobufCMessageDescriptor *type)
{
    struct bytes packed = {0};
    extend(&packed, 0);
    draft->range_bytes = 0;
    draft->total_range_bytes = 0;
    put_message(draft, type, &packed);
    if (take_byte(draft->input) >= HARDLY_EVER) {
        struct input tail = take_bytes(draft->input, take_byte(draft->input) % 16);
        memcpy(extend(&packed, tail.left), tail.bytes, tail.left);
        draft->is_damaged = true;
    }
    struct rpc_buffer message = rpc_buffer_copy(packed.data, packed.size);
    free(packed.data);
    return message;
}
