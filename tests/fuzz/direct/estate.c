#include "tests/fuzz/direct/estate.h"

#include <openssl/sha.h>
#include <stdlib.h>

/* ---- Secrets ---- */

enum { PERIOD_WORDS = 63 };

static uint8_t secrets[SHA256_DIGEST_LENGTH / SECRET_BYTES][SECRET_BYTES];
static uint64_t word_count;

void secrets_choose(struct input input)
{
    SHA256(input.bytes, input.left, secrets[0]);
    word_count = 0;
}

void secrets_fill_from(enum who owner, uint64_t first_word, uint8_t *bytes, size_t size)
{
    /* Its length divides no size that a copy goes by, so a piece in the wrong place shows. */
    uint8_t period[PERIOD_WORDS][SECRET_BYTES + sizeof first_word];
    for (size_t i = 0; i < COUNT_OF(period); i++) {
        uint64_t word = first_word + i;
        memcpy(mempcpy(period[i], secrets[owner], SECRET_BYTES), &word, sizeof word);
    }
    for (size_t at = 0; at < size; at += sizeof period)
        memcpy(bytes + at, period, min_u64(sizeof period, size - at));
}

void secrets_fill(enum who owner, uint8_t *bytes, size_t size)
{
    secrets_fill_from(owner, word_count, bytes, size);
    word_count += PERIOD_WORDS;
}

void secrets_require_none_but(enum who owner, const uint8_t *bytes, size_t size)
{
    for (enum who other = ALICE; other <= ADMIN; other++)
        REQUIRE_OF(name_of(other),
                   other == owner || !memmem(bytes, size, secrets[other], SECRET_BYTES));
}

/* Around the sizes of a link's buffer, a large step, a ring and a piece. */
uint64_t take_size(struct input *input)
{
    static const uint64_t small[] = {5000, 1, 256, 16 * KIB - 24, 16 * KIB + 1, 70 * KIB};
    static const uint64_t large[] = {600 * KIB, MIB, MIB + 1, 2 * MIB + 100};
    uint8_t choice = take_byte(input);
    return choice < 232 ? small[choice % COUNT_OF(small)] : large[choice % COUNT_OF(large)];
}

/* ---- Past the direct protocol ---- */

static uint64_t replied_number;

static void keep_number(const struct script *script, struct rpc_buffer *reply)
{
    void *message = NULL;
    if (is_rpc(script->method, path_acquire_lease)) {
        REQUIRE_OK(rpc_buffer_unpack(reply, PB_TYPE(acquire_lease_response), &message));
        replied_number = ((PbAcquireLeaseResponse *)message)->lease->id;
    } else if (is_rpc(script->method, path_allocate)) {
        REQUIRE_OK(rpc_buffer_unpack(reply, PB_TYPE(allocate_response), &message));
        replied_number = ((PbAllocateResponse *)message)->allocations[0]->id;
    } else if (is_rpc(script->method, path_open_session)) {
        REQUIRE_OK(rpc_buffer_unpack(reply, PB_TYPE(open_session_response), &message));
        replied_number = ((PbOpenSessionResponse *)message)->session_id;
    } else if (is_rpc(script->method, path_fence)) {
        REQUIRE_OK(rpc_buffer_unpack(reply, PB_TYPE(fence_response), &message));
        replied_number = ((PbFenceResponse *)message)->outcome;
    }
    wire_free(message);
}

/* Gives the id or the outcome in the reply, or 0 if there is none. */
static uint64_t ask(enum who who, const char *path, const void *request)
{
    replied_number = 0;
    enum status status = rig_call(&(struct script){.method = rig_method(path),
                                                   .who = who,
                                                   .messages = {rpc_buffer_pack(request)},
                                                   .on_reply = keep_number});
    return status == STATUS_OK ? replied_number : 0;
}

static void move_bytes(const struct holding *holding, uint8_t *bytes, uint64_t offset,
                       uint64_t size_bytes, bool is_write)
{
    struct device *device = node_device_of(&rig.node, holding->lease_id);
    for (uint64_t done = 0; done < size_bytes; done += PIECE_BYTES) {
        struct iovec piece = {bytes + done, min_u64(size_bytes - done, PIECE_BYTES)};
        struct iov_reader source = {.iov = &piece, .left_bytes = piece.iov_len};
        struct alloc_range range = {holding->lease_id, holding->id, offset + done,
                                    piece.iov_len,     ALL_TENANTS, is_write};
        REQUIRE_OK(is_write ? device_write(device, &range, 1, &source, COUNT_NOTHING)
                            : device_read(device, piece.iov_base, &range, 1, COUNT_NOTHING));
    }
}

/* ---- Holdings ---- */

void holding_replace(struct holding *holding, uint64_t id, uint64_t size_bytes)
{
    free(holding->bytes);
    *holding = (struct holding){holding->lease_id, id, size_bytes,
                                id ? BLOCK_IS_THERE : BLOCK_IS_GONE, calloc(1, size_bytes)};
    REQUIRE(holding->bytes);
}

void holding_accept(struct holding *holding, uint64_t offset, uint64_t size_bytes)
{
    if (holding->presence == BLOCK_IS_THERE)
        move_bytes(holding, holding->bytes + offset, offset, size_bytes, false);
}

static void check_holding(const struct holding *holding, enum who owner)
{
    if (holding->presence != BLOCK_IS_THERE)
        return;
    uint8_t *found = malloc(holding->size_bytes);
    REQUIRE(found);
    move_bytes(holding, found, 0, holding->size_bytes, false);
    REQUIRE_OF(name_of(owner), memcmp(found, holding->bytes, holding->size_bytes) == 0);
    free(found);
}

static void open_holding(struct holding *holding, enum who owner, char *device, uint64_t size_bytes)
{
    PbAcquireLeaseRequest acquire = pb_acquire_lease_request();
    acquire.device = device;
    REQUIRE(holding->lease_id = ask(owner, path_acquire_lease, &acquire));

    PbAllocationSpec spec = pb_allocation_spec(), *specs = &spec;
    PbAllocateRequest allocate = pb_allocate_request();
    spec.size_bytes = size_bytes;
    allocate.lease_id = holding->lease_id;
    allocate.n_specs = 1;
    allocate.specs = &specs;
    holding_replace(holding, ask(owner, path_allocate, &allocate), size_bytes);
    check_holding(holding, owner);
    secrets_fill(owner, holding->bytes, size_bytes);
    if (holding->id)
        move_bytes(holding, holding->bytes, 0, size_bytes, true);
}

/* ---- Estates ---- */

void estate_open(struct estate *estate, enum who owner, struct input *input)
{
    PbOpenSessionRequest request = pb_open_session_request();
    *estate = (struct estate){.owner = owner};
    REQUIRE(estate->session_id = ask(owner, path_open_session, &request));
    PbClearNamespaceRequest clear = pb_clear_namespace_request();
    clear.name_space = VALUES_NAMESPACE;
    (void)ask(owner, path_clear_namespace, &clear);
    for (size_t i = 0; i < RIG_DEVICES; i++)
        open_holding(&estate->holdings[i], owner, (char[]){(char)('0' + i), '\0'},
                     take_size(input));
}

void estate_release_lease(struct holding *holding)
{
    PbReleaseLeaseRequest request = pb_release_lease_request();
    request.lease_id = holding->lease_id;
    (void)ask(ADMIN, path_release_lease, &request);
    holding->presence = BLOCK_IS_GONE;
}

void estate_close(struct estate *estate)
{
    estate_check(estate);
    for (size_t i = 0; i < RIG_DEVICES; i++) {
        estate_release_lease(&estate->holdings[i]);
        free(estate->holdings[i].bytes);
        estate->holdings[i].bytes = NULL;
    }
}

int estate_fence(struct estate *estate, uint64_t epoch, bool waits)
{
    PbFenceRequest request = pb_fence_request();
    request.session_id = estate->session_id;
    request.epoch = epoch;
    request.wait = waits;
    estate->closed_epoch = max_u64(estate->closed_epoch, epoch);
    return (int)ask(ADMIN, path_fence, &request);
}

void estate_check(const struct estate *estate)
{
    for (size_t i = 0; i < RIG_DEVICES; i++)
        check_holding(&estate->holdings[i], estate->owner);
}
