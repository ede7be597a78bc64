/* Every operation of the library once, on two GPUs, for sweeps.py. Those that go direct are then
 * repeated through gRPC. Any call may fail, and is then printed; but what a call that succeeds has
 * done must be right. */
#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include "tests/programs/gpu.h"

#define SMALL ((size_t)5000)
#define GRANULE (2 * MIB)
#define PATIENCE (10 * SECOND)

static uint8_t pattern[MIB + SMALL], found[sizeof pattern];
static const uint8_t zeros[sizeof pattern];

static bool succeeded(const char *call, gpupool_error *error)
{
    if (error) {
        CHECK(*gpupool_error_message(error));
        printf("error %s %.*s: %s\n", gpupool_status_name(gpupool_error_status(error)),
               (int)strcspn(call, "("), call, gpupool_error_message(error));
    }
    bool is_success = !error;
    gpupool_error_free(error);
    return is_success;
}

#define DID(call) succeeded(#call, call)
#define ALLOC_OPTIONS(...) (&(gpupool_alloc_options){sizeof(gpupool_alloc_options), __VA_ARGS__})
#define LEASE_OPTIONS(...) (&(gpupool_lease_options){sizeof(gpupool_lease_options), __VA_ARGS__})

static void expect_bytes(const void *pointer, const void *wanted, size_t size)
{
    if (DID(gpupool_read(client, found, pointer, size)))
        CHECK(memcmp(found, wanted, size) == 0);
}

/* A block that has the pattern, or NULL. */
static char *written_block(gpupool_lease *owner, size_t size, const gpupool_alloc_options *options)
{
    void *block = NULL;
    if (!DID(gpupool_alloc(owner, size, options, &block))) {
        CHECK(!block);
        return NULL;
    }
    expect_bytes(block, zeros, size);
    if (DID(gpupool_write(client, block, pattern, size)))
        return block;
    DID(gpupool_free(client, block));
    return NULL;
}

static void use_heaps(void)
{
    for (gpupool_heap heap = GPUPOOL_HEAP_DEVICE; heap <= GPUPOOL_HEAP_MANAGED; heap++) {
        char *block = written_block(lease, SMALL, ALLOC_OPTIONS(.heap = heap, .label = "tour"));
        if (block)
            expect_bytes(block, pattern, SMALL);
        DID(gpupool_free(client, block));
    }
}

/* The large block needs extents that the small ones left behind. */
static void move_extents(void)
{
    const size_t sizes[] = {8 * MIB, 8 * MIB, 8 * MIB};
    void *blocks[COUNT_OF(sizes)], *large = NULL;
    if (!DID(gpupool_alloc_many(lease, sizes, COUNT_OF(sizes), NULL, blocks)))
        return;
    DID(gpupool_fill(client, blocks[0], 0xAB, SMALL));
    DID(gpupool_free(client, blocks[0]));
    DID(gpupool_free(client, blocks[2]));
    if (DID(gpupool_alloc(lease, 24 * MIB, NULL, &large)))
        for (size_t at = 0; at < 24 * MIB; at += 8 * MIB)
            expect_bytes((char *)large + at, zeros, SMALL);
    DID(gpupool_free(client, large));
    DID(gpupool_free(client, blocks[1]));
}

static void copy_scattered(char *first, char *second)
{
    gpupool_transfer *transfer;
    int descriptor;
    const gpupool_piece out[] = {{first, pattern + 1, 100}, {second, pattern + 101, 100}};
    const gpupool_piece in[] = {{found, first, 100}, {found + 100, second, 100}};
    if (!DID(gpupool_write_async(client, out, COUNT_OF(out), &transfer)))
        return;
    DID(gpupool_transfer_descriptor(transfer, &descriptor));
    if (DID(gpupool_transfer_finish(transfer)) &&
        DID(gpupool_read_async(client, in, COUNT_OF(in), &transfer)) &&
        DID(gpupool_transfer_finish(transfer)))
        CHECK(memcmp(found, pattern + 1, 200) == 0);
}

static void copy(void)
{
    gpupool_lease *far = NULL;
    void *target = NULL;
    char *source = written_block(lease, sizeof pattern, NULL);
    if (source && DID(gpupool_copy(client, source + SMALL, source, SMALL)))
        expect_bytes(source + SMALL, pattern, SMALL);
    if (source && DID(gpupool_lease_acquire(client, 1, NULL, &far)) &&
        DID(gpupool_alloc_array(far, "far", "char", 1, SMALL, NULL, &target))) {
        if (DID(gpupool_copy(client, target, source, SMALL)))
            expect_bytes(target, pattern, SMALL);
        copy_scattered(source, target);
    }
    DID(gpupool_lease_release(far));
    DID(gpupool_free(client, source));
}

/* A hold or an open that fails may have taken effect, so those have a lease that ends. */
static void share(gpupool_lease *writer, gpupool_lease *reader, gpupool_heap heap)
{
    gpupool_open_options open = {sizeof open, GPUPOOL_OPEN_CREATE, .mapped = 1};
    gpupool_seal_options seal = {sizeof seal, "about", sizeof "about", .keep = 1};
    gpupool_hold_options hold = {sizeof hold, .mapped = 1};
    gpupool_contents *draft = NULL, *contents = NULL;
    void *block = written_block(writer, SMALL, ALLOC_OPTIONS(.heap = heap, .mapped = 1)), *held;
    if (!block)
        return;
    gpupool_pointer_info info = info_of(client, block);
    CHECK(!info.host_address || memcmp(info.host_address, pattern, SMALL) == 0);
    if (DID(gpupool_hold(reader, info.allocation_id, &hold, &held)))
        DID(gpupool_free(client, held));
    const char *name = info.host_address ? "pinned" : "device";
    if (DID(gpupool_name_open(writer, name, &open, &draft)) &&
        DID(gpupool_name_seal(writer, name, &block, 1, &seal)) &&
        DID(gpupool_name_open(reader, name, &open, &contents))) {
        CHECK(contents->count == 1 && strcmp(contents->metadata, "about") == 0);
        expect_bytes(contents->pointers[0], pattern, SMALL);
    }
    gpupool_contents_free(draft);
    gpupool_contents_free(contents);
}

static void wrap(gpupool_lease *owner)
{
    void *block;
    int memory = memfd_create("tour", MFD_CLOEXEC | MFD_ALLOW_SEALING);
    CHECK(ftruncate(memory, GRANULE) == 0 && write(memory, pattern, SMALL) == SMALL);
    CHECK(fcntl(memory, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    if (DID(gpupool_wrap(owner, memory, GRANULE, ALLOC_OPTIONS(.heap = GPUPOOL_HEAP_PINNED),
                         &block)))
        expect_bytes(block, pattern, SMALL);
    close(memory);

    /* The test's own use of the driver is not to be failed. */
    if (getenv("SOAK_SPARE_DRIVER"))
        return;
    struct own_memory own = own_memory_new(GRANULE);
    if (DID(gpupool_wrap(owner, own.descriptor, GRANULE, NULL, &block)) &&
        DID(gpupool_write(client, block, pattern, SMALL)))
        expect_bytes(block, pattern, SMALL);
    close(own.descriptor);
    own_memory_free(&own);
}

#define VISITOR(name, type) \
    static int name(const type *item, void *context) \
    { \
        (void)context; \
        CHECK(item->struct_size == sizeof *item); \
        return 0; \
    }
VISITOR(visit_server, gpupool_server_info)
VISITOR(visit_health, gpupool_health_info)
VISITOR(visit_lease, gpupool_lease_info)
VISITOR(visit_allocation, gpupool_allocation_info)
VISITOR(visit_name, gpupool_name_info)
VISITOR(visit_layout, gpupool_layout_info)
VISITOR(visit_event, gpupool_event_info)
VISITOR(visit_fit, gpupool_fit_info)
VISITOR(visit_revocation, gpupool_revocation_info)

static void look(void)
{
    gpupool_device_properties properties = {.struct_size = sizeof properties};
    gpupool_memory_stats counters = {.struct_size = sizeof counters};
    gpupool_watch *watch = NULL;
    DID(gpupool_get_device_properties(client, 0, &properties));
    if (DID(gpupool_watch_open(client, 0, 0, &watch)))
        DID(gpupool_watch_next(watch, 0, &counters));
    gpupool_watch_close(watch);
    DID(gpupool_list_servers(client, visit_server, NULL));
    DID(gpupool_list_health(client, visit_health, NULL));
    DID(gpupool_list_leases(client, 0, visit_lease, NULL));
    DID(gpupool_list_allocations(client, 0, 0, visit_allocation, NULL));
    DID(gpupool_list_names(client, 0, visit_name, NULL));
    DID(gpupool_name_lookup(client, 0, "absent", visit_name, NULL));
    DID(gpupool_list_layout(client, 0, 0, visit_layout, NULL));
    DID(gpupool_list_events(client, 0, visit_event, NULL));
    DID(gpupool_list_fits(client, MIB, NULL, visit_fit, NULL));
    DID(gpupool_reset_peak_stats(client, 0));
}

static void share_and_look(void)
{
    gpupool_lease *writer = NULL, *reader = NULL;
    if (DID(gpupool_lease_acquire(client, 0, NULL, &writer)) &&
        DID(gpupool_lease_acquire(client, 0, NULL, &reader))) {
        share(writer, reader, GPUPOOL_HEAP_DEVICE);
        share(writer, reader, GPUPOOL_HEAP_PINNED);
        wrap(writer);
        look();
        DID(gpupool_name_abandon(writer, "none"));
        DID(gpupool_name_delete(client, 0, "device", NULL));
        DID(gpupool_name_delete(client, 0, "pinned", NULL));
        DID(gpupool_lease_revoke(client, 0, gpupool_lease_id(reader), visit_revocation, NULL));
    }
    DID(gpupool_lease_release(reader));
    DID(gpupool_lease_release(writer));
}

static void reserve(void)
{
    gpupool_fit_options first = {sizeof first, .device = "0"};
    gpupool_lease *parent = NULL, *child = NULL;
    void *never;
    if (DID(gpupool_reserve(client, 4 * GRANULE, &first, NULL, &parent)) &&
        DID(gpupool_lease_acquire(
            client, 0, LEASE_OPTIONS(.parent_lease_id = gpupool_lease_id(parent)), &child))) {
        written_block(child, SMALL, NULL);
        gpupool_error *refusal = gpupool_alloc(child, TIB, NULL, &never);
        CHECK(refusal);
        gpupool_error_free(refusal);
    }
    DID(gpupool_lease_release(child));
    DID(gpupool_lease_release(parent));
}

static int count_allocation(const gpupool_allocation_info *allocation, void *count)
{
    (void)allocation;
    ++*(size_t *)count;
    return 0;
}

/* The program has freed all that it was given, so the lease should come to hold nothing. */
static void report_stranded(void)
{
    size_t count = 0;
    for (uint64_t deadline = monotonic_ns() + PATIENCE; monotonic_ns() < deadline; nap()) {
        count = 0;
        if (!DID(gpupool_list_allocations(client, 0, gpupool_lease_id(lease), count_allocation,
                                          &count)) ||
            count == 0)
            return;
    }
    printf("stranded %zu\n", count);
}

static bool connect_by(const char *setting)
{
    size_t device_count;
    gpupool_transport transport;
    CHECK(setenv("GPUPOOL_TRANSPORT", setting, true) == 0);
    if (!DID(gpupool_connect(NULL, NULL, &client)) ||
        !DID(gpupool_device_count(client, &device_count)))
        return false;
    if (DID(gpupool_get_transport(client, 0, &transport)) &&
        transport != GPUPOOL_TRANSPORT_SHARED_MEMORY && strcmp(setting, "auto") == 0)
        printf("no ring\n");
    return DID(gpupool_lease_acquire(client, 0, NULL, &lease));
}

static void note_misses(const char *verb, const gpupool_cache_item *items, size_t count)
{
    for (size_t i = 0; i < count; i++)
        if (!items[i].ok)
            printf("missed %s %zu\n", verb, i);
}

/* A fault makes a miss rather than an error. The second value takes two pieces of a transfer. */
static void use_cache(void)
{
    const gpupool_cache_piece values[] = {{pattern + 1, SMALL}, {pattern, sizeof pattern}};
    const gpupool_cache_piece room = {found, sizeof found};
    gpupool_cache_item items[] = {{.key = "a", .key_size = 1, &values[0], .piece_count = 1},
                                  {.key = "b", .key_size = 1, &values[1], .piece_count = 1}};
    if (DID(gpupool_cache_put(client, "tour", items, COUNT_OF(items))))
        note_misses("put", items, COUNT_OF(items));
    if (DID(gpupool_cache_contains(client, "tour", items, COUNT_OF(items))))
        note_misses("contains", items, COUNT_OF(items));
    if (DID(gpupool_cache_get(client, "tour", items, COUNT_OF(items))))
        note_misses("get", items, COUNT_OF(items));
    for (size_t i = 0; i < COUNT_OF(items); i++) {
        CHECK(!items[i].ok || (items[i].value_size == values[i].size &&
                               memcmp(items[i].value, values[i].data, values[i].size) == 0));
        free(items[i].value);
    }
    memset(found, 0, sizeof found);
    items[1].pieces = &room;
    if (DID(gpupool_cache_get_into(client, "tour", &items[1], 1)))
        note_misses("get_into", &items[1], 1);
    CHECK(!items[1].ok || memcmp(found, pattern, sizeof pattern) == 0);
    if (DID(gpupool_cache_delete(client, "tour", items, COUNT_OF(items))))
        note_misses("delete", items, COUNT_OF(items));
}

static void use_what_can_go_direct(void)
{
    gpupool_memory_stats counters = {.struct_size = sizeof counters};
    move_extents();
    copy();
    use_cache();
    DID(gpupool_get_memory_stats(client, 0, &counters));
}

SCENARIO(tour)
{
    for (size_t i = 0; i < sizeof pattern; i++)
        pattern[i] = (uint8_t)(i % 251 + 1);
    if (!connect_by("auto"))
        return;
    use_heaps();
    use_what_can_go_direct();
    share_and_look();
    reserve();
    DID(gpupool_trim(client, 0, NULL));
    report_stranded();

    DID(gpupool_lease_release(lease));
    gpupool_disconnect(client);
    lease = NULL;
    client = NULL;
    if (!connect_by("grpc"))
        return;
    use_what_can_go_direct();
    report_stranded();
}
