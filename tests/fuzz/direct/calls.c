/* Makes calls that keep to the protocol, and notes what must come of them. */
#include "tests/fuzz/direct/values.h"

/* A choice is one byte. The higher it is, the odder is what it stands for. */
enum { SELDOM = 192, RARELY = 240 };

struct draft {
    struct client *client;
    struct input *input;
    struct open_call *call;
    struct frame frame;
};

static uint64_t total_bytes(const struct open_call *call)
{
    uint64_t total = 0;
    for (size_t i = 0; i < call->target_count; i++)
        total += call->targets[i].size_bytes;
    return total;
}

static struct holding *take_holding(struct draft *draft)
{
    struct holding *holding = &TAKE_ONE_OF(draft->input, draft->client->estate.holdings);
    draft->call->may_fail |= holding->presence != BLOCK_IS_THERE;
    return holding;
}

/* ---- Ranges ---- */

static struct direct_range spoil_range(struct direct_range range, const struct holding *own,
                                       const struct holding *others, uint8_t choice)
{
    const struct direct_range wrong[] = {
        {others->lease_id, others->id, 0, others->size_bytes},
        {own->lease_id, others->id + !others->id, 0, 1},
        {others->lease_id, own->id, 0, 1},
        {own->lease_id, own->id, range.offset, own->size_bytes - range.offset + 1},
        {own->lease_id, own->id, own->size_bytes, 1},
        {own->lease_id, own->id, UINT64_MAX, 2},
        {own->lease_id, own->id, 1, UINT64_MAX},
        {0, 0, 0, 1},
    };
    return wrong[choice % COUNT_OF(wrong)];
}

/* The target is of the client's own even if the range is wrong, when the call changes nothing. */
static struct direct_range take_range(struct draft *draft, struct target *out)
{
    struct holding *own = take_holding(draft);
    uint8_t choice = take_byte(draft->input);
    *out = (struct target){own, 0, own->size_bytes};
    if (choice >= SELDOM / 2) {
        out->offset = own->size_bytes * take_byte(draft->input) / UINT8_MAX;
        out->size_bytes = min_u64(take_size(draft->input), own->size_bytes - out->offset);
    }
    struct direct_range range = {own->lease_id, own->id, out->offset, out->size_bytes};
    draft->call->must_fail |= own->presence == BLOCK_IS_GONE;
    if (choice < RARELY)
        return range;
    draft->call->must_fail = true;
    const struct estate *others = &clients[draft->client == clients].estate;
    return spoil_range(range, own, &others->holdings[own - draft->client->estate.holdings], choice);
}

static PbRange encode_range(struct direct_range range)
{
    PbRange message = pb_range();
    message.lease_id = range.lease_id;
    message.allocation_id = range.allocation_id;
    message.offset = range.offset;
    message.size_bytes = range.size_bytes;
    return message;
}

/* ---- Frames ---- */

static uint8_t *queue_call(struct draft *draft, size_t size)
{
    draft->frame.size = (uint32_t)size;
    queue_add(&draft->client->unsent, &draft->frame, sizeof draft->frame);
    return queue_extend(&draft->client->unsent, size);
}

static void queue_message(struct draft *draft, const void *message)
{
    protobuf_c_message_pack(message,
                            queue_call(draft, protobuf_c_message_get_packed_size(message)));
}

static void queue_ranges(struct draft *draft)
{
    struct direct_range ranges[MAX_TARGETS];
    struct open_call *call = draft->call;
    uint8_t choice = take_byte(draft->input);
    call->target_count = choice < SELDOM / 2 ? 1 : choice % (MAX_TARGETS + 1);
    for (size_t i = 0; i < call->target_count; i++)
        ranges[i] = take_range(draft, &call->targets[i]);
    draft->frame.flags = choice & 8 ? FRAME_IS_PART : 0;
    size_t size = call->target_count * sizeof *ranges;
    memcpy(queue_call(draft, size), ranges, size);
}

/* Sends the call's bytes. The first few frames have sizes from the input, and may be empty. */
static void queue_data(struct draft *draft)
{
    struct queue *unsent = &draft->client->unsent;
    uint64_t left = draft->call->bytes.end;
    const uint8_t *bytes = queue_extend(&draft->call->bytes, 0) - left;
    for (bool is_last = false; !is_last;) {
        uint64_t choice = take_byte(draft->input);
        uint64_t wanted = choice == 0 ? PIECE_BYTES : (choice - 1) * (choice - 1);
        uint32_t size = (uint32_t)min_u64(left, wanted);
        is_last = size == left && choice % 2 == 0;
        struct frame frame = {FRAME_DATA, .flags = is_last ? FRAME_IS_LAST : 0, .size = size};
        queue_add(unsent, &frame, sizeof frame);
        queue_add(unsent, bytes, size);
        bytes += size;
        left -= size;
    }
}

/* ---- Each call ---- */

static void compose_write(struct draft *draft)
{
    queue_ranges(draft);
    uint64_t size = total_bytes(draft->call);
    secrets_fill(draft->client->estate.owner, queue_extend(&draft->call->bytes, size), size);
    queue_data(draft);
}

static void compose_fill(struct draft *draft)
{
    struct open_call *call = draft->call;
    PbRange range = encode_range(take_range(draft, &call->targets[call->target_count++]));
    PbFillRequest request = pb_fill_request();
    request.range = &range;
    request.value = take_byte(draft->input);
    memset(queue_extend(&call->bytes, total_bytes(call)), (int)request.value, total_bytes(call));
    queue_message(draft, &request);
}

static void compose_copy(struct draft *draft)
{
    struct open_call *call = draft->call;
    struct target from, *to = &call->targets[call->target_count++];
    PbRange source = encode_range(take_range(draft, &from));
    PbRange target = encode_range(take_range(draft, to));
    to->size_bytes = min_u64(to->size_bytes, from.size_bytes);
    if (!call->must_fail)
        source.size_bytes = target.size_bytes = to->size_bytes;
    /* Ranges that overlap are refused. */
    call->may_fail |= from.holding == to->holding;
    queue_add(&call->bytes, from.holding->bytes + from.offset, to->size_bytes);
    PbCopyRequest request = pb_copy_request();
    request.source = &source;
    request.target = &target;
    queue_message(draft, &request);
}

/* A block in the place of one that it has, which the same call frees. */
static void compose_allocate(struct draft *draft)
{
    struct open_call *call = draft->call;
    struct holding *holding = take_holding(draft);
    PbAllocationSpec spec = pb_allocation_spec(), *specs = &spec;
    PbAllocateRequest request = pb_allocate_request();
    spec.size_bytes = take_size(draft->input);
    request.lease_id = holding->lease_id;
    request.n_specs = 1;
    request.specs = &specs;
    request.n_free_allocation_ids = holding->id != 0;
    request.free_allocation_ids = &holding->id;
    request.brief = true;
    char request_id[32];
    (void)snprintf(request_id, sizeof request_id, "%" PRIu64, ++rig.id_count);
    if (take_byte(draft->input) % 2)
        request.request_id = request_id;
    queue_message(draft, &request);
    call->targets[call->target_count++] = (struct target){holding, 0, spec.size_bytes};
    call->may_fail = true;
    holding->presence = BLOCK_IS_UNCERTAIN;
}

static void compose_free(struct draft *draft)
{
    struct holding *holding = take_holding(draft);
    PbFreeRequest request = pb_free_request();
    request.lease_id = holding->lease_id;
    request.n_allocation_ids = 1;
    request.allocation_ids = &holding->id;
    queue_message(draft, &request);
    draft->call->targets[draft->call->target_count++] = (struct target){.holding = holding};
    holding->presence = BLOCK_IS_UNCERTAIN;
}

static void compose_stats(struct draft *draft)
{
    uint8_t choice = take_byte(draft->input);
    PbGetMemoryStatsRequest request = pb_get_memory_stats_request();
    char device[] = {(char)('0' + choice % (RIG_DEVICES + 1)), '\0'};
    request.device = device;
    request.brief = choice & 4;
    draft->call->must_fail |= choice % (RIG_DEVICES + 1) == RIG_DEVICES;
    queue_message(draft, &request);
}

static void compose_renewal(struct draft *draft)
{
    PbRenewLeasesRequest request = pb_renew_leases_request();
    request.n_lease_ids = 1;
    request.lease_ids = &take_holding(draft)->lease_id;
    queue_message(draft, &request);
}

/* All four requests of the cache begin with the fields of a get's. */
static void queue_keys(struct draft *draft, bool has_sizes)
{
    struct open_call *call = draft->call;
    ProtobufCBinaryData keys[MAX_CALL_KEYS];
    uint64_t sizes[MAX_CALL_KEYS];
    call->key_count = (take_byte(draft->input) + 1U) % (MAX_CALL_KEYS + 1);
    for (size_t i = 0; i < call->key_count; i++) {
        uint8_t choice = take_byte(draft->input);
        call->keys[i] = choice % VALUE_KEYS;
        call->must_fail |= choice >= RARELY;
        keys[i] = (ProtobufCBinaryData){choice < RARELY, &call->keys[i]};
        sizes[i] = value_size(call->keys[i]) + call->asks_for_other_sizes;
    }
    PbGetValuesRequest request = pb_get_values_request();
    request.name_space = VALUES_NAMESPACE;
    request.n_keys = call->key_count;
    request.keys = keys;
    request.n_sizes = has_sizes ? call->key_count : 0;
    request.sizes = sizes;
    queue_message(draft, &request);
}

static void compose_keys(struct draft *draft)
{
    queue_keys(draft, false);
}

static void compose_get(struct draft *draft)
{
    uint8_t choice = take_byte(draft->input);
    draft->call->asks_for_other_sizes = choice >= SELDOM;
    queue_keys(draft, choice >= SELDOM / 2);
}

static void compose_put(struct draft *draft)
{
    struct open_call *call = draft->call;
    queue_keys(draft, true);
    for (size_t i = 0; i < call->key_count; i++) {
        value_append(&call->bytes, draft->client->estate.owner, call->keys[i]);
        draft->client->estate.put_keys |= UINT32_C(1) << call->keys[i];
    }
    queue_data(draft);
}

static void compose_nothing(struct draft *draft)
{
    (void)queue_call(draft, 0);
}

static void join_session(struct draft *draft, uint8_t choice)
{
    struct estate *estate = &draft->client->estate;
    draft->frame.session_id = estate->session_id;
    draft->frame.epoch = estate->closed_epoch + 1;
    if (choice >= RARELY && choice % 2)
        draft->frame.session_id = clients[draft->client == clients].estate.session_id;
    else if (choice >= RARELY)
        draft->frame.epoch = estate->closed_epoch;
    else
        draft->call->epoch = ++estate->closed_epoch;
    draft->call->must_fail |= choice >= RARELY;
}

void client_compose_call(struct client *client, struct input *input)
{
    static const struct kind {
        enum direct_call code;
        void (*compose)(struct draft *draft);
    } kinds[] = {
        {DIRECT_write, compose_write},
        {DIRECT_read, queue_ranges},
        {DIRECT_fill, compose_fill},
        {DIRECT_copy, compose_copy},
        {DIRECT_allocate, compose_allocate},
        {DIRECT_free, compose_free},
        {DIRECT_flat_stats, compose_stats},
        {DIRECT_get_memory_stats, compose_stats},
        {DIRECT_renew_leases, compose_renewal},
        {DIRECT_open_session, compose_nothing},
        {DIRECT_write, compose_write},
        {DIRECT_read, queue_ranges},
        {DIRECT_put_values, compose_put},
        {DIRECT_get_values, compose_get},
        {DIRECT_find_keys, compose_keys},
        {DIRECT_delete_keys, compose_keys},
    };
    const struct kind *kind = &TAKE_ONE_OF(input, kinds);
    struct open_call *call = &client->call;
    struct draft draft = {client, input, call, {FRAME_CALL, (uint8_t)kind->code, 0, 0, 0, 0}};
    REQUIRE(!call->code);
    call->code = kind->code;
    call->allocation_count = tenant_of(client->estate.owner)->allocations;
    call->may_fail = client->standing != IN_GOOD_STANDING || slots_are_stopping();
    bool is_for_observers = kind->compose == compose_stats || kind->compose == compose_nothing;
    call->must_fail =
        client->standing > ROLE_LOWERED || (client->standing == ROLE_LOWERED && !is_for_observers);
    uint8_t choice = take_byte(input);
    if (choice >= SELDOM / 2)
        join_session(&draft, choice);
    kind->compose(&draft);
    if (!client->is_honest)
        client_turn_dishonest(client);
}
