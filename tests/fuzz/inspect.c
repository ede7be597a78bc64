/* Any reply must be one that a strict client can read, and must show a user nothing of another's.
 */
#include "common/text.h"
#include "grpc/reflection/v1/reflection.pb-c.h"
#include "tests/fuzz/requests.h"

struct types {
    const char *path;
    const ProtobufCMessageDescriptor *request, *reply;
};

static struct types types_of(const struct rpc_method *method)
{
#define TYPES(service, Rpc, rpc, ...) {path_##rpc, PB_TYPE(rpc##_request), PB_TYPE(rpc##_response)},
    static const struct types known[] = {
        {"/grpc.health.", &grpc__health__v1__health_check_request__descriptor,
         &grpc__health__v1__health_check_response__descriptor},
        {"/grpc.reflection.", &grpc__reflection__v1__server_reflection_request__descriptor,
         &grpc__reflection__v1__server_reflection_response__descriptor},
        RPC_LIST(TYPES)};
    const struct types *found = NULL;
    for (const struct types *at = known; at < known + COUNT_OF(known); at++)
        if (strncmp(method->path, at->path, strlen(at->path)) == 0 &&
            (!found || strlen(at->path) > strlen(found->path)))
            found = at;
    REQUIRE_OF(method->path, found);
    return *found;
}

const ProtobufCMessageDescriptor *request_type_of(const struct rpc_method *method)
{
    return types_of(method).request;
}

const struct thing *known_find(const struct known *known, uint64_t id)
{
    for (size_t i = 0; i < known->count; i++)
        if (known->items[i].id == id)
            return &known->items[i];
    return NULL;
}

static void remember(struct known *known, struct thing thing)
{
    if (known->count < MAX_KNOWN && !known_find(known, thing.id))
        known->items[known->count++] = thing;
}

static void inspect_message(enum who who, const ProtobufCMessage *message);

static void inspect_value(enum who who, const ProtobufCFieldDescriptor *field, const void *values,
                          size_t index)
{
    if (field->type == PROTOBUF_C_TYPE_MESSAGE) {
        inspect_message(who, ((const ProtobufCMessage *const *)values)[index]);
    } else if (field->type == PROTOBUF_C_TYPE_STRING) {
        const char *text = ((const char *const *)values)[index];
        REQUIRE_OF(field->name, is_utf8(text));
        if (strcmp(field->name, "next_page_token") == 0)
            text_copy(memory.page_token, sizeof memory.page_token, text);
    } else if (field->type == PROTOBUF_C_TYPE_UINT64 && who != ADMIN &&
               strcmp(field->name, "lost_lease_ids") != 0 && !strstr(field->name, "_bytes")) {
        uint64_t number = ((const uint64_t *)values)[index];
        const struct thing *thing = known_find(&memory.leases, number);
        if (!thing)
            thing = known_find(&memory.allocations, number);
        REQUIRE_OF(field->name, !thing || thing->owner == who);
    }
}

static void inspect_message(enum who who, const ProtobufCMessage *message)
{
    for (size_t i = 0; message && i < message->descriptor->n_fields; i++) {
        const ProtobufCFieldDescriptor *field = &message->descriptor->fields[i];
        const void *value = (const char *)message + field->offset;
        const void *quantifier = (const char *)message + field->quantifier_offset;
        if (field->label == PROTOBUF_C_LABEL_REPEATED) {
            for (size_t k = 0; k < *(const size_t *)quantifier; k++)
                inspect_value(who, field, *(const void *const *)value, k);
        } else if (!(field->flags & PROTOBUF_C_FIELD_FLAG_ONEOF) ||
                   *(const uint32_t *)quantifier == field->id) {
            inspect_value(who, field, value, 0);
        }
    }
}

static void note_lease(const PbLease *lease)
{
    enum who owner = ALICE;
    while (owner < STRANGER && strcmp(lease->tenant, name_of(owner)) != 0)
        owner++;
    REQUIRE(owner != STRANGER);
    remember(&memory.leases, (struct thing){.id = lease->id, .owner = owner});
}

static void note_allocations(const PbAllocateResponse *reply)
{
    for (size_t i = 0; i < reply->n_allocations; i++) {
        const PbAllocation *made = reply->allocations[i];
        REQUIRE(made->n_lease_ids == 1 && made->active_bytes >= made->size_bytes);
        const struct thing *lease = known_find(&memory.leases, made->lease_ids[0]);
        if (lease)
            remember(&memory.allocations,
                     (struct thing){made->id, lease->id, made->size_bytes, lease->owner, 0});
    }
}

/* A damaged request may have put a few bytes of any kind. */
static void inspect_values(enum who who, ProtobufCBinaryData data)
{
    uint8_t others[512];
    for (enum who other = ALICE; data.len && other <= ADMIN; other++) {
        memset(others, value_byte_of(other), sizeof others);
        REQUIRE_OF(name_of(other),
                   other == who || !memmem(data.data, data.len, others, sizeof others));
    }
}

static void inspect_namespaces(enum who who, const PbListNamespacesResponse *reply)
{
    for (size_t i = 0; i < reply->n_namespaces; i++)
        REQUIRE(who == ADMIN || strcmp(reply->namespaces[i]->tenant, name_of(who)) == 0);
}

void inspect_reply(const struct script *script, struct rpc_buffer *reply)
{
    const ProtobufCMessageDescriptor *type = types_of(script->method).reply;
    void *message = NULL;
    REQUIRE_OK(rpc_buffer_unpack(reply, type, &message));
    if (type == PB_TYPE(acquire_lease_response))
        note_lease(((PbAcquireLeaseResponse *)message)->lease);
    if (type == PB_TYPE(allocate_response))
        note_allocations(message);
    if (type == PB_TYPE(open_session_response))
        remember(&memory.sessions,
                 (struct thing){.id = ((PbOpenSessionResponse *)message)->session_id,
                                .owner = script->who});
    if (type == PB_TYPE(read_response))
        memory.read_bytes += ((PbReadResponse *)message)->data.len;
    if (type == PB_TYPE(get_values_response))
        inspect_values(script->who, ((PbGetValuesResponse *)message)->data);
    if (type == PB_TYPE(list_namespaces_response))
        inspect_namespaces(script->who, message);
    if (type == PB_TYPE(create_map_ticket_response)) {
        ProtobufCBinaryData ticket = ((PbCreateMapTicketResponse *)message)->ticket;
        REQUIRE(ticket.len == TICKET_BYTES);
        memcpy(memory.ticket, ticket.data, ticket.len);
    }
    inspect_message(script->who, message);
    wire_free(message);
}
