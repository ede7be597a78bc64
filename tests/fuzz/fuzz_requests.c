/* Sequences of requests by several tenants, with time passing and callers hanging up between them.
 *
 * A step is its kind, a length and that many choices. So a change to one step leaves the others as
 * they were, and a step without choices is an ordinary request. */
#include <fcntl.h>
#include <unistd.h>

#include "tests/fuzz/requests.h"

#include "server/node/drain.h"

enum { MAX_STEPS = 64, MAX_CHOICES = 64, PROBE_BYTES = 4096 };

struct memory memory;

/* Both ends of it, as whatever lay there before is as likely to show at either. */
static void require_zeros(const struct thing *made)
{
    static const uint8_t zeros[PROBE_BYTES];
    uint8_t found[PROBE_BYTES];
    uint64_t size = min_u64(made->size_bytes, sizeof found);
    for (uint64_t end = 0; end < 2 && size; end++) {
        struct alloc_range range = {made->lease_id, made->id,    end * (made->size_bytes - size),
                                    size,           ALL_TENANTS, false};
        REQUIRE_OK(device_read(node_device_of(&rig.node, made->lease_id), found, &range, 1,
                               COUNT_NOTHING));
        REQUIRE(memcmp(found, zeros, size) == 0);
    }
}

/* The others succeed whether the lease is there or not. */
static bool needs_its_lease(const struct rpc_method *method)
{
    return !is_rpc(method, path_free) && !is_rpc(method, path_release_lease) &&
           !is_rpc(method, path_list_allocations);
}

/* Both a call and a fence close their epoch. */
static void check_session(const struct script *script, const struct draft *draft)
{
    struct thing *session = draft->session;
    bool may_use = session->owner == script->who || script->who == ADMIN;
    if (!is_rpc(script->method, path_fence))
        REQUIRE_OF(script->method->path, may_use && draft->epoch > session->closed_epoch);
    if (may_use)
        session->closed_epoch = max_u64(session->closed_epoch, draft->epoch);
}

static void check_success(const struct script *script, const struct draft *draft,
                          size_t first_new_allocation)
{
    if (draft->is_damaged)
        return;
    if (draft->session)
        check_session(script, draft);
    if (draft->names_foreign_lease && needs_its_lease(script->method))
        REQUIRE_OF(script->method->path, script->who == ADMIN);
    if (is_rpc(script->method, path_read))
        REQUIRE(memory.read_bytes == draft->total_range_bytes);
    if (is_rpc(script->method, path_create_map_ticket))
        memory.is_ticket_to_wrap = !draft->allocation;
    /* A repeated answer may be of memory that has been used since. */
    for (size_t i = first_new_allocation; i < memory.allocations.count && !draft->has_request_id;
         i++)
        require_zeros(&memory.allocations.items[i]);
}

static void call(struct input *input, const struct rpc_method *method)
{
    static const enum who callers[] = {ALICE, ALICE, ALICE, ALICE, ALICE,    BOB,
                                       BOB,   ADMIN, ADMIN, ADMIN, OBSERVER, STRANGER};
    uint8_t manner = take_byte(input);
    struct draft draft = {.input = input, .who = TAKE_ONE_OF(input, callers)};
    struct script script = {.method = method,
                            .who = draft.who,
                            .patience = manner >= 240 ? manner % 4 : 0,
                            .on_reply = inspect_reply};
    size_t count = method->request_type ? 1 : manner % MAX_SCRIPT_MESSAGES + 1U;
    for (size_t i = 0; i < count; i++)
        script.messages[i] = compose(&draft, request_type_of(method));
    /* In any other request, a session's id only filters a list. */
    if (!is_rpc(method, path_fence))
        draft.session = NULL;
    if (manner % 4 == 3)
        compose_session(&draft, script.session, sizeof script.session);

    size_t first_new_allocation = memory.allocations.count;
    memory.read_bytes = 0;
    if (rig_call(&script) == STATUS_OK)
        check_success(&script, &draft, first_new_allocation);
}

static void redeem(struct input *input)
{
    uint8_t packet[64];
    PbMapRequest request = pb_map_request();
    request.version = MAP_PROTOCOL_VERSION;
    request.ticket = (ProtobufCBinaryData){sizeof memory.ticket, memory.ticket};
    struct parcel parcel = {.bytes = packet,
                            .size = gpupool__v1__map_request__pack(&request, packet),
                            .hangs_up = take_byte(input) >= 240};
    if (memory.is_ticket_to_wrap)
        parcel.descriptors[parcel.descriptor_count++] = rig_memfd(4 * MIB, F_SEAL_SHRINK);
    int descriptor;
    wire_free(rig_redeem(&parcel, &descriptor));
    if (descriptor >= 0)
        close(descriptor);
}

/* What can befall a daemon beside calls. */
static void happen(struct input *input)
{
    static const uint64_t spans[] = {SECOND, 100 * MILLISECOND, 14 * SECOND, MINUTE, 2 * HOUR};
    static const uint64_t quotas[] = {NO_QUOTA, 0, MIB, 4 * MIB};
    uint8_t choice = take_byte(input);
    if (choice < 64)
        rig_pass_time(TAKE_ONE_OF(input, spans));
    else if (choice < 128)
        rig_check_ledger();
    else if (choice < 176)
        rig_unmap(choice);
    else if (choice < 224)
        rig_hang_up(choice);
    else if (choice < 252)
        tenant_of(choice & 1 ? ALICE : BOB)->quota_bytes = TAKE_ONE_OF(input, quotas);
    else
        node_begin_drain(&rig.node);
}

static void step(uint8_t choice, struct input *input)
{
    if (choice < 24) {
        call(input, rig_method(path_acquire_lease));
    } else if (choice < 56) {
        call(input, rig_method(path_allocate));
    } else if (choice < 72) {
        call(input, rig_method(path_create_map_ticket));
        redeem(input);
    } else if (choice < 76) {
        redeem(input);
    } else if (choice < 80) {
        call(input, rig_method(path_open_session));
    } else if (choice < 104) {
        happen(input);
    } else {
        call(input, &rig.server.methods[(choice - 104U) % rig.server.method_count]);
    }
}

int LLVMFuzzerTestOneInput(const uint8_t *data, size_t size)
{
    struct input input = {data, size};
    memory = (struct memory){0};
    rig_open();
    for (size_t i = 0; i < MAX_STEPS && input.left; i++) {
        uint8_t kind = take_byte(&input);
        struct input choices = take_bytes(&input, take_byte(&input) % MAX_CHOICES);
        step(kind, &choices);
    }
    rig_close();
    return 0;
}
