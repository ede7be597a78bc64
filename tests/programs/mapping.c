/* Mapped and wrapped memory. */
#include <fcntl.h>
#include <sys/mman.h>
#include <sys/resource.h>
#include <sys/wait.h>
#include <unistd.h>

#include "tests/programs/gpu.h"

#define ODD_BYTES (3 * MIB + 5)

static const gpupool_hold_options held_mapped = {.struct_size = sizeof held_mapped, .mapped = 1};

static gpupool_pointer_info map_new(gpupool_heap heap, size_t size)
{
    gpupool_alloc_options options = {
        .struct_size = sizeof options, .label = "weights", .heap = heap, .mapped = 1};
    void *pointer = NULL;
    OK(gpupool_alloc(lease, size, &options, &pointer));
    return info_of(client, pointer);
}

static bool server_holds(gpupool_client *reader, const void *pointer, uint8_t value, size_t size)
{
    uint8_t *found = random_bytes(size, 3);
    OK(gpupool_read(reader, found, pointer, size));
    bool holds = found[0] == value && memcmp(found, found + 1, size - 1) == 0;
    free(found);
    return holds;
}

static gpupool_heap_stats heap_stats(gpupool_heap heap)
{
    gpupool_heap_stats result = {.struct_size = sizeof result};
    OK(gpupool_get_heap_stats(client, 0, heap, &result));
    return result;
}

static void share_on(gpupool_heap heap, gpupool_client *other, gpupool_lease *others)
{
    void *pointer = NULL, *again = NULL;
    gpupool_pointer_info block = map_new(heap, ODD_BYTES);
    CHECK(block.mappable && block.heap == heap && (block.gpu_address != 0) == is_on_gpu());
    CHECK((block.host_address == block.base) == (heap == GPUPOOL_HEAP_PINNED || !is_on_gpu()));
    CHECK(!is_on_gpu() || !has_current_context());
    CHECK(mapped_holds(&block, 0) && heap_stats(heap).active_bytes == 4 * MIB);

    mapped_fill(&block, 1);
    wait_for_gpu(&block);
    CHECK(server_holds(client, block.base, 1, ODD_BYTES));
    OK(gpupool_fill(client, block.base, 2, ODD_BYTES));
    CHECK(mapped_holds(&block, 2));

    OK(gpupool_hold(others, block.allocation_id, &held_mapped, &pointer));
    OK(gpupool_hold(others, block.allocation_id, NULL, &again));
    CHECK(again == pointer && gpupool_count(other, pointer) == 2);
    gpupool_pointer_info alias = info_of(other, pointer);
    mapped_fill(&block, 3);
    /* Unmapping must wait for that. */
    OK(gpupool_free(client, block.base));
    CHECK(mapped_holds(&alias, 3) && heap_stats(heap).active_bytes == 4 * MIB);
    OK(gpupool_free(other, pointer));
    OK(gpupool_free(other, pointer));
    CHECK(heap_stats(heap).active_bytes == 0 && heap_stats(heap).num_frees == 1);
    WAIT_UNTIL(heap_stats(heap).reserved_bytes == 0);
}

SCENARIO(mapped_memory_is_the_servers_memory)
{
    gpupool_client *other;
    gpupool_lease *others;
    connect_and_lease();
    OK(gpupool_connect(NULL, NULL, &other));
    OK(gpupool_lease_acquire(other, 0, NULL, &others));
    share_on(GPUPOOL_HEAP_DEVICE, other, others);
    if (is_on_gpu())
        share_on(GPUPOOL_HEAP_PINNED, other, others);
    gpupool_disconnect(other);
}

SCENARIO(what_cannot_be_mapped_is_not_kept)
{
    gpupool_lease *second;
    void *pointer = NULL;
    connect_and_lease();
    OK(gpupool_lease_acquire(client, 0, NULL, &second));
    char *pooled = allocate(100);
    FAILS(gpupool_hold(second, info_of(client, pooled).allocation_id, &held_mapped, &pointer),
          NOT_MAPPABLE, "not made mappable");
    OK(gpupool_free(client, pooled));
    CHECK(stats().active_bytes == 0);

    /* Each try has one more descriptor, and so fails at a later step. */
    gpupool_alloc_options options = {.struct_size = sizeof options, .mapped = 1};
    struct rlimit files, usual;
    OK(gpupool_free(client, map_new(0, 1).base));
    CHECK(getrlimit(RLIMIT_NOFILE, &usual) == 0);
    int lowest = dup(0);
    close(lowest);
    for (rlim_t spare = 0; spare < 2; spare++) {
        files = (struct rlimit){(rlim_t)lowest + spare, usual.rlim_max};
        CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);
        FAILS(gpupool_alloc(lease, 1, &options, &pointer), LIMIT_EXCEEDED, "ulimit -n");
        CHECK(setrlimit(RLIMIT_NOFILE, &usual) == 0);
        CHECK(stats().active_bytes == 0 && !pointer);
    }
}

SCENARIO(a_hidden_gpu_cannot_be_mapped)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .mapped = 1};
    void *pointer = NULL;
    connect_and_lease();
    FAILS(gpupool_alloc(lease, 1, &options, &pointer), NOT_MAPPABLE, "CUDA_VISIBLE_DEVICES");
    CHECK(stats().active_bytes == 0);
}

SCENARIO(a_mapping_outlives_its_lease)
{
    connect_and_lease();
    gpupool_pointer_info block = map_new(0, 16 * MIB);
    mapped_fill(&block, 0x5A);
    wait_for_gpu(&block);
    ask("lose_the_lease");
    gpupool_error *loss;
    WAIT_UNTIL((loss = gpupool_lease_check(lease)));
    FAILS(loss, LEASE_LOST, "");
    CHECK(mapped_holds(&block, 0x5A));
    mapped_fill(&block, 0x5B);
    CHECK(mapped_holds(&block, 0x5B));
    ask("finish");
}

SCENARIO(a_forked_child_keeps_its_mapping_counted)
{
    int pipe_ends[2], status;
    char byte;
    connect_and_lease();
    gpupool_pointer_info block = map_new(0, 2 * MIB);
    mapped_fill(&block, 9);
    CHECK(pipe(pipe_ends) == 0);
    pid_t child = fork();
    if (child == 0)
        _exit(read(pipe_ends[0], &byte, 1) != 1 || *(char *)block.base != 9);
    OK(gpupool_free(client, block.base));
    CHECK(stats().orphaned_bytes == 2 * MIB);
    CHECK(write(pipe_ends[1], "x", 1) == 1 && waitpid(child, &status, 0) == child && status == 0);
    WAIT_UNTIL(stats().active_bytes == 0);
}

static void wrap_and_use(const gpupool_pointer_info *own, int descriptor, gpupool_heap heap)
{
    const clika_rt_api *rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    gpupool_alloc_options options = {.struct_size = sizeof options, .heap = heap};
    gpupool_pointer_info info = {.struct_size = sizeof info};
    clika_rt_memory_stats counters;
    clika_rt_device device;
    void *wrapped = NULL, *held = NULL;
    mapped_fill(own, 4);
    wait_for_gpu(own);
    OK(rt->device_at(0, &device));
    OK(rt->wrap(device, descriptor, own->size_bytes, &options, &wrapped));
    CHECK(close(descriptor) == 0);
    OK(rt->get_pointer_info(wrapped, &info));
    CHECK(info.wrapped && !info.host_address && !info.gpu_address);
    OK(rt->memory_stats(device, &counters));
    CHECK(counters.wrapped_bytes == own->size_bytes && counters.wrapped_allocs == 1);
    CHECK(counters.active_bytes + counters.reserved_bytes + counters.num_allocs == 0);

    OK(gpupool_hold(lease, info.allocation_id, NULL, &held));
    OK(rt->deallocate(wrapped));
    CHECK(server_holds(client, held, 4, own->size_bytes));
    OK(gpupool_fill(client, held, 0, own->size_bytes));
    CHECK(mapped_holds(own, 0));
    OK(gpupool_fill(client, held, 5, own->size_bytes));
    OK(rt->hold(device, info.allocation_id, NULL, &wrapped));
    OK(rt->deallocate(wrapped));
    OK(gpupool_free(client, held));
    OK(gpupool_trim(client, 0, NULL));
    CHECK(stats().wrapped_bytes + stats().wrapped_allocs == 0 && mapped_holds(own, 5));
}

SCENARIO(wrapped_memory_stays_its_owners)
{
    connect_and_lease();
    int descriptor = memfd_create("own", MFD_ALLOW_SEALING);
    CHECK(ftruncate(descriptor, ODD_BYTES) == 0 &&
          fcntl(descriptor, F_ADD_SEALS, F_SEAL_SHRINK) == 0);
    gpupool_pointer_info own = {.size_bytes = ODD_BYTES};
    own.host_address = mmap(NULL, ODD_BYTES, PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
    if (is_on_gpu())
        FAILS(gpupool_wrap(lease, descriptor, ODD_BYTES, NULL, &own.base), INVALID_ARGUMENT,
              "a memfd belongs on the pinned heap");
    wrap_and_use(&own, descriptor, is_on_gpu() ? GPUPOOL_HEAP_PINNED : 0);
    FAILS(gpupool_wrap(lease, 9999, 1, NULL, &own.base), INVALID_ARGUMENT,
          "not an open descriptor");

    if (is_on_gpu()) {
        struct own_memory memory = own_memory_new(4 * MIB);
        wrap_and_use(&memory.block, memory.descriptor, 0);
        own_memory_free(&memory);
    }
}
