/* Names, reservations and child leases. */
#include "tests/programs/gpu.h"

static gpupool_error *open_name(gpupool_lease *under, uint64_t mode, gpupool_contents **out)
{
    gpupool_open_options options = {sizeof options, .mode = mode, .mapped = 1, .wait_ms = 50};
    return gpupool_name_open(under, "model", &options, out);
}

static int note_name(const gpupool_name_info *name, void *out)
{
    CHECK(strcmp(name->name, "model") == 0 && strcmp(name->tenant, "default") == 0);
    *(gpupool_name_info *)out = *name;
    return 0;
}

static gpupool_name_info listed(void)
{
    gpupool_name_info name = {0};
    OK(gpupool_list_names(client, 0, note_name, &name));
    return name;
}

static void write_and_seal(gpupool_heap heap)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .heap = heap, .mapped = 1};
    gpupool_seal_options sealing = {sizeof sealing, .metadata = "shape", .metadata_size = 6,
                                    .linger_ms = 600000};
    gpupool_contents *contents;
    void *parts[2];
    OK(gpupool_alloc_many(lease, (size_t[]){MIB, 100}, 2, &options, parts));
    gpupool_pointer_info block = info_of(client, parts[0]);
    FAILS(gpupool_name_seal(lease, "model", parts, 2, &sealing), WRONG_STATE, "not the writer");
    CHECK(!block.host_address || !is_read_only(&block));

    OK(open_name(lease, GPUPOOL_OPEN_CREATE, &contents));
    CHECK(contents->writer && contents->count == 0 && !listed().sealed);
    gpupool_contents_free(contents);
    block = info_of(client, parts[0]);
    /* Sealing must wait for this. */
    mapped_fill(&block, 6);
    OK(gpupool_name_seal(lease, "model", parts, 2, &sealing));
    CHECK(info_of(client, parts[0]).sealed && (!block.host_address || is_read_only(&block)));
    FAILS(gpupool_fill(client, parts[1], 0, 1), SEALED, "read-only");
    CHECK(listed().holder_count == 1 && listed().expires_in_ms == GPUPOOL_UNLIMITED);
}

static void publish_on(gpupool_heap heap)
{
    gpupool_lease *reader;
    gpupool_contents *contents;
    OK(gpupool_lease_acquire(client, 0, NULL, &reader));
    FAILS(open_name(reader, 0, &contents), NOT_FOUND, "no name \"model\"");
    OK(open_name(reader, GPUPOOL_OPEN_CREATE, &contents));
    gpupool_contents_free(contents);
    FAILS(open_name(lease, GPUPOOL_OPEN_CREATE, &contents), DEADLINE_EXCEEDED, "is writing it");
    OK(gpupool_name_abandon(reader, "model"));

    write_and_seal(heap);
    OK(gpupool_lease_release(lease));
    CHECK(listed().holder_count == 0 && listed().expires_in_ms <= 600000);
    CHECK(listed().size_bytes == MIB + 100 && listed().active_bytes == 4 * MIB);

    lease = reader;
    OK(open_name(lease, GPUPOOL_OPEN_WAIT, &contents));
    CHECK(!contents->writer && contents->count == 2 && contents->sizes[1] == 100);
    CHECK(contents->metadata_size == 6 && strcmp(contents->metadata, "shape") == 0);
    OK(gpupool_name_delete(client, 0, "model", NULL));
    gpupool_pointer_info block = info_of(client, contents->pointers[0]);
    CHECK(block.sealed && mapped_holds(&block, 6) && (!block.host_address || is_read_only(&block)));
    OK(gpupool_free(client, contents->pointers[0]));
    OK(gpupool_free(client, contents->pointers[1]));
    gpupool_contents_free(contents);
    CHECK(stats().active_bytes == 0 && listed().id == 0);
}

SCENARIO(a_name_keeps_sealed_memory_between_leases)
{
    connect_and_lease();
    publish_on(GPUPOOL_HEAP_DEVICE);
    if (is_on_gpu())
        publish_on(GPUPOOL_HEAP_PINNED);
}

/* The test gives a parent on the second device alone. */
SCENARIO(leases_come_under_the_parents_of_the_environment)
{
    gpupool_lease *child, *late;
    void *pointer;
    connect_and_lease();
    OK(gpupool_lease_acquire(client, 1, NULL, &child));
    CHECK(gpupool_lease_device(child) == 1);
    OK(gpupool_alloc(child, 8 * MIB, NULL, &pointer));
    ask("end_the_parent");
    FAILS(gpupool_fill(client, pointer, 0, 1), LEASE_LOST, "");
    FAILS(gpupool_lease_acquire(client, 1, NULL, &late), LEASE_LOST, "the parent");
    allocate(1);
    setenv("GPUPOOL_LEASES", "7", 1);
    FAILS(gpupool_lease_acquire(client, 0, NULL, &late), INVALID_ARGUMENT, "ID@ADDRESS");
}
