/* What the worker does with its memory. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/soak/worker.h"

enum { NAMES = 8, GPU_DEVICE = 1, MAX_PIECES = 4, TIDYING_SECONDS = 60 };

struct part {
    size_t offset, size;
};

static uint64_t new_seed(void)
{
    return random_below(UINT32_MAX);
}

/* Mostly small, and now and then over several pieces of a transfer. */
static size_t random_size(void)
{
    return 1 + random_below(random_below(12) ? UINT64_C(1) << random_below(18) : 3 * MIB);
}

static struct part random_part(size_t size)
{
    size_t offset = random_below(size);
    return (struct part){offset, 1 + random_below(size - offset)};
}

/* Mapping takes a server on this host, so a worker in another namespace does none. */
static bool may_map(void)
{
    return !getenv("SOAK_REMOTE");
}

/* The daemons have vaults, so no restart is an excuse, and only heaps that they keep are used. */
static bool is_kept(void)
{
    return getenv("SOAK_KEPT");
}

void forget_block(struct block *block)
{
    free(block->bytes);
    *block = (struct block){0};
}

static void drop(struct site *site, struct block *block)
{
    succeeded(site, gpupool_free(client, block->pointer));
    forget_block(block);
}

static bool compare(struct site *site, const void *pointer, const uint8_t *wanted, size_t size)
{
    uint8_t *found = random_bytes(size, new_seed());
    bool is_read = succeeded(site, gpupool_read(client, found, pointer, size));
    CHECK(!is_read || memcmp(found, wanted, size) == 0);
    free(found);
    return is_read;
}

static bool verify(struct site *site, struct block *block)
{
    const void *mapped = info_of(client, block->pointer).host_address;
    CHECK(!mapped || memcmp(mapped, block->bytes, block->size) == 0);
    return compare(site, block->pointer, block->bytes, block->size);
}

/* A write that failed leaves a mix of bytes. It must not come back to spoil this one. */
static void restore(struct site *site, struct block *block)
{
    if (succeeded(site, gpupool_write(client, block->pointer, block->bytes, block->size)))
        puts("step restore");
    else
        drop(site, block);
}

static bool wrote(struct site *site, struct block *block, gpupool_error *error)
{
    if (block->is_sealed) {
        CHECK(error);
        succeeded_unless(site, GPUPOOL_SEALED, error);
        return false;
    }
    bool is_written = succeeded(site, error);
    if (!is_written)
        restore(site, block);
    return is_written;
}

/* ---- Steps that fill an empty place ---- */

static bool allocate_zeroed(struct site *site, struct block *block,
                            const gpupool_alloc_options *options)
{
    void *pointer;
    size_t size = random_size();
    if (!succeeded_unless(site, GPUPOOL_OUT_OF_MEMORY,
                          gpupool_alloc(site->lease, size, options, &pointer)))
        return false;
    *block = (struct block){pointer, calloc(1, size), size, false};
    CHECK(block->bytes && (uintptr_t)pointer % max_u64(options->alignment, 256) == 0);
    return verify(site, block);
}

static bool step_allocate(struct site *site, struct block *block)
{
    uint64_t heap_count = is_kept() ? GPUPOOL_HEAP_PINNED : GPUPOOL_HEAP_MANAGED;
    gpupool_alloc_options options = {
        sizeof options, random_below(4) ? 0 : UINT64_C(256) << random_below(14),
        .heap = site->device == GPU_DEVICE ? 1 + random_below(heap_count) : 0};
    return allocate_zeroed(site, block, &options);
}

static bool step_map(struct site *site, struct block *block)
{
    gpupool_alloc_options options = {
        sizeof options, .mappable = 1, .mapped = may_map(),
        .heap = site->device == GPU_DEVICE ? 1 + random_below(GPUPOOL_HEAP_PINNED) : 0};
    if (!allocate_zeroed(site, block, &options) || !may_map())
        return false;
    gpupool_pointer_info info = info_of(client, block->pointer);
    uint8_t value = (uint8_t)new_seed();
    CHECK(mapped_holds(&info, 0));
    mapped_fill(&info, value);
    wait_for_gpu(&info);
    memset(block->bytes, value, block->size);
    return verify(site, block);
}

static bool step_wrap(struct site *site, struct block *block)
{
    gpupool_alloc_options options = {sizeof options,
                                     .heap = site->device == GPU_DEVICE ? GPUPOOL_HEAP_PINNED : 0};
    if (!may_map())
        return false;
    void *pointer = NULL;
    size_t size = round_up(random_size(), 4 * KIB);
    *block = (struct block){.bytes = random_bytes(size, new_seed()), .size = size};
    int memory = memfd_create("worker", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECK(write(memory, block->bytes, size) == (ssize_t)size);
    CHECK(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    bool is_wrapped = succeeded(site, gpupool_wrap(site->lease, memory, size, &options, &pointer));
    close(memory);
    block->pointer = pointer;
    if (!is_wrapped)
        forget_block(block);
    return is_wrapped && verify(site, block);
}

static bool step_batch(struct site *site, struct block *unused)
{
    const size_t sizes[] = {random_size(), random_size(), random_size()};
    void *pointers[COUNT_OF(sizes)];
    (void)unused;
    if (!succeeded_unless(site, GPUPOOL_OUT_OF_MEMORY,
                          gpupool_alloc_many(site->lease, sizes, COUNT_OF(sizes), NULL, pointers)))
        return false;
    for (size_t i = 0; i < COUNT_OF(sizes); i++) {
        struct block block = {pointers[i], calloc(1, sizes[i]), sizes[i], false};
        CHECK(block.bytes);
        verify(site, &block);
        succeeded(site, gpupool_fill(client, block.pointer, 0xAB, block.size));
        drop(site, &block);
    }
    return true;
}

/* A name's metadata is the seed of its bytes, so any process can check them. */
static bool publish(struct site *site, struct block *block, const char *name)
{
    uint64_t seed = new_seed();
    gpupool_alloc_options options = {sizeof options, .mappable = 1,
                                     .mapped = may_map() && site->maps_names};
    gpupool_seal_options seal = {sizeof seal, &seed, sizeof seed, .linger_ms = 1000};
    if (!allocate_zeroed(site, block, &options))
        return false;
    void *pointer = block->pointer;
    free(block->bytes);
    block->bytes = random_bytes(block->size, seed);
    if (!wrote(site, block, gpupool_write(client, pointer, block->bytes, block->size)))
        return false;
    /* Another worker may have deleted the draft, and a third made the name anew. */
    gpupool_error *error = gpupool_name_seal(site->lease, name, &pointer, 1, &seal);
    gpupool_status status = gpupool_error_status(error);
    bool is_overtaken =
        status == GPUPOOL_NOT_FOUND || status == GPUPOOL_WRONG_STATE || status == GPUPOOL_SEALED;
    block->is_sealed = succeeded_unless(site, is_overtaken ? status : GPUPOOL_OK, error);
    return block->is_sealed;
}

static bool adopt(struct site *site, struct block *block, const gpupool_contents *contents)
{
    uint64_t seed;
    CHECK(contents->count == 1 && contents->metadata_size == sizeof seed);
    memcpy(&seed, contents->metadata, sizeof seed);
    *block = (struct block){contents->pointers[0], random_bytes(contents->sizes[0], seed),
                            contents->sizes[0], true};
    bool is_verified = verify(site, block);
    if (gpupool_count(client, block->pointer) > 1)
        drop(site, block);
    return is_verified;
}

static bool step_name(struct site *site, struct block *block)
{
    gpupool_open_options options = {sizeof options, GPUPOOL_OPEN_CREATE,
                                    .mapped = may_map() && site->maps_names, .wait_ms = 500};
    gpupool_contents *contents = NULL;
    char name[16];
    (void)snprintf(name, sizeof name, "shared-%" PRIu64, random_below(NAMES));
    if (random_below(8) == 0)
        succeeded_unless(site, GPUPOOL_NOT_FOUND,
                         gpupool_name_delete(client, site->device, name, NULL));
    /* The wait runs out if the name's writer is paused or dead. */
    bool is_done = succeeded_unless(site, GPUPOOL_DEADLINE_EXCEEDED,
                                    gpupool_name_open(site->lease, name, &options, &contents));
    if (is_done && contents->writer)
        is_done = publish(site, block, name);
    else if (is_done)
        is_done = adopt(site, block, contents);
    /* The lease may still be the name's writer, or have sealed it. */
    if (!is_done && contents && contents->writer)
        site->is_lost = true;
    gpupool_contents_free(contents);
    return is_done;
}

/* ---- Steps on a block ---- */

static bool step_write(struct site *site, struct block *block)
{
    struct part part = random_part(block->size);
    uint8_t *data = random_bytes(part.size, new_seed());
    bool is_written =
        wrote(site, block, gpupool_write(client, block->pointer + part.offset, data, part.size));
    if (is_written)
        memcpy(block->bytes + part.offset, data, part.size);
    free(data);
    return is_written;
}

static bool step_fill(struct site *site, struct block *block)
{
    struct part part = random_part(block->size);
    uint8_t value = (uint8_t)new_seed();
    if (!wrote(site, block, gpupool_fill(client, block->pointer + part.offset, value, part.size)))
        return false;
    memset(block->bytes + part.offset, value, part.size);
    return true;
}

static bool step_copy(struct site *site, struct block *block)
{
    struct site *other = &sites[random_below(DEVICES)];
    const struct block *source = &other->blocks[random_below(BLOCKS)];
    if (!source->pointer || source == block || block->is_sealed)
        return false;
    struct part part = random_part(min_u64(block->size, source->size));
    gpupool_error *error =
        gpupool_copy(client, block->pointer + part.offset, source->pointer, part.size);
    if (!error) {
        memcpy(block->bytes + part.offset, source->bytes, part.size);
        return true;
    }
    /* Either side may be at fault, and a read of each tells which. */
    gpupool_status status = gpupool_error_status(error);
    bool is_of_a_site = status == GPUPOOL_LEASE_LOST || status == GPUPOOL_UNAVAILABLE ||
                        status == GPUPOOL_DEADLINE_EXCEEDED || status == GPUPOOL_SHUTTING_DOWN ||
                        status == GPUPOOL_CANCELLED;
    succeeded_unless(site, other != site && is_of_a_site && !is_kept() ? status : GPUPOOL_OK,
                     error);
    compare(other, source->pointer, source->bytes, source->size);
    restore(site, block);
    return false;
}

/* The read is submitted before the write has ended, and must see it all the same. */
static bool step_scatter(struct site *site, struct block *block)
{
    if (block->is_sealed)
        return false;
    gpupool_piece pieces[MAX_PIECES];
    gpupool_transfer *writing = NULL, *reading = NULL;
    uint8_t *data = random_bytes(block->size, new_seed()), *found = random_bytes(block->size, 0);
    for (size_t i = 0; i < MAX_PIECES; i++) {
        struct part part = random_part(block->size);
        pieces[i] = (gpupool_piece){block->pointer + part.offset, data, part.size};
        memcpy(block->bytes + part.offset, data, part.size);
    }
    gpupool_piece whole = {found, block->pointer, block->size};
    bool is_done = succeeded(site, gpupool_write_async(client, pieces, MAX_PIECES, &writing)) &&
                   succeeded(site, gpupool_read_async(client, &whole, 1, &reading));
    bool cancels = is_done && random_below(8) == 0;
    if (cancels)
        gpupool_transfer_cancel(writing);
    bool is_written = succeeded_unless(site, cancels ? GPUPOOL_CANCELLED : GPUPOOL_OK,
                                       gpupool_transfer_finish(writing));
    bool is_read = succeeded(site, gpupool_transfer_finish(reading));
    is_done = is_done && is_written && is_read;
    if (is_done)
        CHECK(memcmp(found, block->bytes, block->size) == 0);
    else
        restore(site, block);
    free(data);
    free(found);
    return is_done;
}

/* The bytes outlive their first holder. */
static bool step_hold(struct site *site, struct block *block)
{
    gpupool_pointer_info info = info_of(client, block->pointer);
    gpupool_hold_options options = {sizeof options, may_map() && info.mappable && !info.wrapped};
    struct block held = *block;
    void *pointer;
    if (!succeeded(site, gpupool_hold(site->guest, info.allocation_id, &options, &pointer)))
        return false;
    held.pointer = pointer;
    block->bytes = NULL;
    drop(site, block);
    bool is_verified = verify(site, &held);
    drop(site, &held);
    return is_verified;
}

static bool step_free(struct site *site, struct block *block)
{
    bool is_verified = verify(site, block);
    drop(site, block);
    return is_verified;
}

static int add_size(const gpupool_allocation_info *allocation, void *total)
{
    *(uint64_t *)total += allocation->size_bytes;
    return 0;
}

/* What a call without an answer has left, the library takes back in the background. */
static bool step_recount(struct site *site, struct block *unused)
{
    uint64_t known = 0, deadline = monotonic_ns() + TIDYING_SECONDS * SECOND;
    (void)unused;
    for (size_t i = 0; i < BLOCKS; i++)
        known += site->blocks[i].size;
    for (;;) {
        uint64_t listed = 0;
        if (!succeeded(site,
                       gpupool_list_allocations(client, site->device, gpupool_lease_id(site->lease),
                                                add_size, &listed)))
            return false;
        if (listed == known)
            return true;
        CHECK((site->is_doubtful || is_kept()) && listed > known && monotonic_ns() < deadline);
        usleep(50000);
    }
}

struct step {
    const char *name;
    bool (*take)(struct site *site, struct block *block);
};

void take_step(struct site *site)
{
    static const struct step on_nothing[] = {
        {"allocate", step_allocate}, {"allocate", step_allocate}, {"allocate", step_allocate},
        {"batch", step_batch},       {"map", step_map},           {"wrap", step_wrap},
        {"name", step_name},
    };
    static const struct step on_a_block[] = {
        {"read", verify},    {"write", step_write},     {"write", step_write}, {"fill", step_fill},
        {"copy", step_copy}, {"scatter", step_scatter}, {"hold", step_hold},   {"free", step_free},
        {"free", step_free}, {"recount", step_recount},
    };
    struct block *block = &site->blocks[random_below(BLOCKS)];
    const struct step *step;
    if (block->pointer)
        step = &on_a_block[random_below(COUNT_OF(on_a_block))];
    else
        step = &on_nothing[random_below(COUNT_OF(on_nothing))];
    if (step->take(site, block))
        printf("step %s\n", step->name);
}
