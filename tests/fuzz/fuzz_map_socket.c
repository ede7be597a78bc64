/* Packets on the map socket. A ticket works once, in time and with the right descriptor, and
 * nothing else does. */
#include <fcntl.h>
#include <sys/eventfd.h>
#include <sys/stat.h>
#include <unistd.h>

#include "tests/fuzz/rig.h"

enum { MAX_STEPS = 32, WRAP_BYTES = 8192, MAPPED_BYTES = 1000, TICKET_SECONDS = 2 };

struct issued {
    uint8_t secret[TICKET_BYTES];
    enum who who;
    uint64_t deadline;
    bool is_to_wrap, is_used;
};

/* Each user has a lease that outlasts any input, and a mappable allocation full of its mark. */
static struct {
    struct user {
        uint64_t lease_id, allocation_id;
        bool is_released;
    } users[2];
    struct issued tickets[MAX_STEPS];
    size_t ticket_count;
    void *reply;
    const ProtobufCMessageDescriptor *reply_type;
} state;

static uint8_t mark_of(enum who who)
{
    return (uint8_t)*name_of(who);
}

static void keep_reply(const struct script *script, struct rpc_buffer *reply)
{
    (void)script;
    wire_free(state.reply);
    REQUIRE_OK(rpc_buffer_unpack(reply, state.reply_type, &state.reply));
}

/* The reply lasts until the next call. */
static void *call(enum who who, const char *path, const void *request,
                  const ProtobufCMessageDescriptor *reply_type)
{
    struct script script = {.method = rig_method(path),
                            .who = who,
                            .messages = {rpc_buffer_pack(request)},
                            .on_reply = keep_reply};
    state.reply_type = reply_type;
    REQUIRE_OF(path, rig_call(&script) == STATUS_OK);
    return state.reply;
}

#define CALL(who, rpc, request) call(who, path_##rpc, request, PB_TYPE(rpc##_response))

static void prepare(enum who who)
{
    struct user *user = &state.users[who];
    PbDuration ttl = pb_duration(HOUR);
    PbAcquireLeaseRequest acquire = pb_acquire_lease_request();
    acquire.device = "0";
    acquire.ttl = &ttl;
    user->lease_id = ((PbAcquireLeaseResponse *)CALL(who, acquire_lease, &acquire))->lease->id;

    PbAllocationSpec spec = pb_allocation_spec();
    spec.size_bytes = MAPPED_BYTES;
    spec.mappable = true;
    PbAllocateRequest allocate = pb_allocate_request();
    allocate.lease_id = user->lease_id;
    allocate.n_specs = 1;
    allocate.specs = (PbAllocationSpec *[]){&spec};
    user->allocation_id =
        ((PbAllocateResponse *)CALL(who, allocate, &allocate))->allocations[0]->id;

    struct alloc_range all = {user->lease_id, user->allocation_id, 0,
                              MAPPED_BYTES,   ALL_TENANTS,         true};
    REQUIRE_OK(device_fill(rig.node.devices[0], &all, mark_of(who)));
}

static void issue(enum who who, bool is_to_wrap)
{
    if (state.users[who].is_released)
        return;
    PbDuration ttl = pb_duration(TICKET_SECONDS * SECOND);
    PbAllocationSpec spec = pb_allocation_spec();
    spec.size_bytes = WRAP_BYTES;
    PbCreateMapTicketRequest request = pb_create_map_ticket_request();
    request.lease_id = state.users[who].lease_id;
    request.allocation_id = is_to_wrap ? 0 : state.users[who].allocation_id;
    request.wrap = is_to_wrap ? &spec : NULL;
    request.ttl = &ttl;
    const PbCreateMapTicketResponse *reply = CALL(who, create_map_ticket, &request);

    struct issued *ticket = &state.tickets[state.ticket_count++];
    *ticket = (struct issued){
        .who = who, .deadline = rig.now + TICKET_SECONDS * SECOND, .is_to_wrap = is_to_wrap};
    memcpy(ticket->secret, reply->ticket.data, TICKET_BYTES);
}

static void release(enum who who)
{
    PbReleaseLeaseRequest request = pb_release_lease_request();
    request.lease_id = state.users[who].lease_id;
    CALL(who, release_lease, &request);
    state.users[who].is_released = true;
}

static struct input take_bytes_if(struct input *input, bool is_wanted)
{
    size_t size = 0;
    if (is_wanted)
        size = take_byte(input);
    return take_bytes(input, size);
}

/* Bytes of the input, and then perhaps a request with a real ticket, more bytes and padding. */
static size_t write_packet(struct input *input, uint8_t packet[2 * MAX_PACKET_BYTES])
{
    uint8_t shape = take_byte(input);
    struct input before = take_bytes_if(input, shape & 1);
    uint8_t *end = mempcpy(packet, before.bytes, before.left);
    if (!(shape & 2) && state.ticket_count) {
        struct issued *ticket =
            &state.tickets[state.ticket_count - 1 - take_byte(input) % state.ticket_count];
        PbMapRequest request = pb_map_request();
        request.version = MAP_PROTOCOL_VERSION;
        request.ticket = (ProtobufCBinaryData){TICKET_BYTES, ticket->secret};
        end += gpupool__v1__map_request__pack(&request, end);
    }
    struct input after = take_bytes_if(input, shape & 4);
    size_t size = (size_t)((uint8_t *)mempcpy(end, after.bytes, after.left) - packet);
    if (shape & 8 && size)
        packet[take_byte(input) % size] ^= 1;
    if (shape & 16)
        size = subtract_floor(size, take_byte(input));
    if (shape & 32) {
        /* An unknown field, which brings the packet to about the limit. */
        size_t padding = MAX_PACKET_BYTES - size - take_byte(input) % 8;
        size += wire_bytes_prefix(packet + size, 15, padding);
        memset(packet + size, 0, padding);
        size += padding;
    }
    return size;
}

/* Only kind 0 can be wrapped. */
static int make_descriptor(unsigned kind)
{
    switch (kind) {
    case 0:
        return rig_memfd(WRAP_BYTES, F_SEAL_SHRINK);
    case 1:
        return rig_memfd(WRAP_BYTES, 0);
    case 2:
        return rig_memfd(WRAP_BYTES - 1, F_SEAL_SHRINK);
    case 3:
        return rig_memfd(WRAP_BYTES, F_SEAL_SHRINK | F_SEAL_WRITE);
    default:
        return eventfd(0, EFD_CLOEXEC);
    }
}

/* The ticket that this parcel uses up, if any. */
static struct issued *ticket_in(const struct parcel *parcel)
{
    if (parcel->size > MAX_PACKET_BYTES || parcel->descriptor_count > 1)
        return NULL;
    struct issued *found = NULL;
    PbMapRequest *request = NULL;
    error_free(wire_unpack_flat(parcel->bytes, parcel->size, PB_TYPE(map_request), &request));
    if (request && request->version == MAP_PROTOCOL_VERSION && request->ticket.len == TICKET_BYTES)
        for (struct issued *at = state.tickets; at < state.tickets + state.ticket_count; at++)
            if (memcmp(at->secret, request->ticket.data, TICKET_BYTES) == 0)
                found = at;
    wire_free(request);
    return found && !found->is_used && rig.now < found->deadline ? found : NULL;
}

static void check_mapping(const struct issued *ticket, const PbMapResponse *answer, int descriptor)
{
    struct stat file;
    uint8_t edge[2];
    REQUIRE(answer->allocation_id == state.users[ticket->who].allocation_id);
    REQUIRE(fstat(descriptor, &file) == 0 && (uint64_t)file.st_size == answer->size_bytes);
    REQUIRE(pread(descriptor, edge, sizeof edge, MAPPED_BYTES - 1) == sizeof edge);
    REQUIRE(edge[0] == mark_of(ticket->who) && edge[1] == 0);
    REQUIRE(ftruncate(descriptor, 0) != 0);
    close(descriptor);
}

static uint64_t count_wrapped(void)
{
    struct counters counters;
    device_read_counters(rig.node.devices[0], &counters);
    return counters.wrapped_allocs;
}

static void send_packet(struct input *input)
{
    static const size_t counts[] = {0, 1, 0, 1, 1, 2, 3, MAX_PARCEL_DESCRIPTORS};
    uint8_t packet[2 * MAX_PACKET_BYTES];
    struct parcel parcel = {.bytes = packet, .size = write_packet(input, packet)};
    parcel.descriptor_count = TAKE_ONE_OF(input, counts);
    unsigned kind = take_byte(input) % 5;
    parcel.hangs_up = take_byte(input) >= 224;
    for (size_t i = 0; i < parcel.descriptor_count; i++)
        parcel.descriptors[i] = make_descriptor(kind);

    struct issued *ticket = ticket_in(&parcel);
    bool is_due = ticket && !state.users[ticket->who].is_released &&
                  parcel.descriptor_count == ticket->is_to_wrap && !(ticket->is_to_wrap && kind);
    if (ticket)
        ticket->is_used = true;

    int descriptor;
    uint64_t wrapped_before = count_wrapped();
    PbMapResponse *answer = rig_redeem(&parcel, &descriptor);
    if (answer)
        REQUIRE_OF(answer->message, is_due == !*answer->reason);
    REQUIRE(count_wrapped() == wrapped_before + (answer && is_due && ticket->is_to_wrap));
    if (answer && is_due && !ticket->is_to_wrap)
        check_mapping(ticket, answer, descriptor);
    else
        REQUIRE(descriptor == -1);
    wire_free(answer);
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    memset(&state, 0, sizeof state);
    rig_open();
    prepare(ALICE);
    prepare(BOB);
    for (size_t i = 0; i < MAX_STEPS && input.left; i++) {
        uint8_t choice = take_byte(&input);
        enum who who = choice & 1 ? BOB : ALICE;
        if (choice < 96)
            issue(who, choice & 2);
        else if (choice < 224)
            send_packet(&input);
        else if (choice < 240)
            rig_pass_time(SECOND);
        else if (choice < 248)
            rig_unmap(choice);
        else
            release(who);
    }
    wire_free(state.reply);
    rig_close();
    return 0;
}
