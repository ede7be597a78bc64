/* Kokkos-style tracking, heaps, the views and watches. */
#include <pthread.h>

#include "tests/programs/scenario.h"

SCENARIO(blocks_are_tracked_by_any_address_inside)
{
    const clika_rt_api *rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    clika_rt_device device;
    char label[16], *view = NULL;
    size_t size = sizeof label;
    void *block, *other = label;
    OK(rt->device_at(0, &device));
    FAILS(rt->allocate_tracked(device, "x", "double", 8, SIZE_MAX / 4, &other), INVALID_ARGUMENT,
          "overflow");
    OK(rt->allocate_tracked(device, "x", "double", 8, 0, &other));
    CHECK(other == NULL && rt->count(NULL) == 0);
    OK(rt->allocate_tracked(device, "a\n\"", "double", 8, 32, &block));
    OK(rt->allocate(device, 1, &other));

    char *last = (char *)block + 255;
    OK(rt->increment(last));
    OK(rt->increment(block));
    CHECK(rt->count(last) == 3 && rt->count(last + 1) == 0 && rt->count(label) == 0);
    FAILS(rt->increment(last + 1), INVALID_POINTER, "past the end");
    CHECK(rt->query_label(last, label, &size) == CLIKA_RT_OK && strcmp(label, "a\n\"") == 0 &&
          size == 4);
    size = 2;
    CHECK(rt->query_label(last, label, &size) == CLIKA_RT_BUFFER_TOO_SMALL && size == 4);

    FILE *stream = open_memstream(&view, &size);
    OK(rt->print_memory_view(stream));
    CHECK(fclose(stream) == 0);
    CHECK(strstr(view, "\"a\\n\\\"\" type=\"double\" element_size=8 elements=32 range=[") == view);
    CHECK(strstr(view, "count=3\n\"\" type=\"byte\" element_size=1 elements=1 "));
    free(view);
    CHECK((stream = fopen("/dev/full", "w")));
    FAILS(rt->print_memory_view(stream), INTERNAL, "cannot write");
    (void)fclose(stream);

    ask("pause_server"); /* Above zero, no call is made. */
    OK(rt->deallocate(block));
    OK(rt->decrement(last));
    ask("resume_server");
    clika_rt_memory_stats counters;
    OK(rt->decrement(last));
    FAILS(rt->decrement(last), INVALID_POINTER, "freed already");
    OK(rt->deallocate(other));
    OK(rt->empty_cache(device));
    OK(rt->reset_peak_stats(device));
    OK(rt->memory_stats(device, &counters));
    CHECK(counters.num_frees == 2 && counters.peak_reserved_bytes == 0);
}

static void *count_up_and_down(void *pointer)
{
    for (int i = 0; i < 20000; i++) {
        OK(gpupool_increment(client, pointer));
        OK(gpupool_decrement(client, pointer));
    }
    return NULL;
}

SCENARIO(any_thread_may_count)
{
    pthread_t threads[4];
    connect_and_lease();
    char *block = allocate(100);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        CHECK(pthread_create(&threads[i], NULL, count_up_and_down, block + i) == 0);
    for (size_t i = 0; i < COUNT_OF(threads); i++)
        pthread_join(threads[i], NULL);
    CHECK(gpupool_count(client, block) == 1 && stats().num_frees == 0);
}

SCENARIO(heaps_and_views_through_the_library)
{
    gpupool_heap_stats heap = {.struct_size = sizeof heap};
    gpupool_extended_stats extended = {.struct_size = sizeof extended};
    gpupool_cal_status cal;
    gpupool_alloc_options options = {.struct_size = sizeof options};
    void *block;
    connect_and_lease();
    for (options.heap = GPUPOOL_HEAP_DEVICE; options.heap <= GPUPOOL_HEAP_MANAGED; options.heap++) {
        OK(gpupool_alloc(lease, options.heap * MIB, &options, &block));
        OK(gpupool_write(client, block, "abc", 3));
        CHECK(device_holds(block, "abc", 4));
        OK(gpupool_get_heap_stats(client, 0, options.heap, &heap));
        CHECK(heap.heap == options.heap && heap.active_bytes == options.heap * MIB);
    }
    options.heap = UINT64_C(1) << 32;
    FAILS(gpupool_alloc(lease, 1, &options, &block), INVALID_ARGUMENT, "no heap number");

    OK(gpupool_get_extended_stats(client, 0, &extended));
    CHECK(extended.PinnedMemoryBytes == 5 * MIB && extended.UnifiedMemoryBytes == 4 * MIB);
    CHECK(extended.TotalTransferredBytes == 28 && extended.LastUpdate[10] == 'T');

    memset(&cal, 0xFF, sizeof cal);
    cal.struct_size = 16;
    OK(gpupool_get_cal_status(client, 0, &cal));
    CHECK(cal.struct_size == 16 && cal.availCachedRemoteRAM == 1022 &&
          cal.availVisibleHeap == UINT32_MAX);
    cal.struct_size = sizeof cal;
    OK(gpupool_get_cal_status(client, 0, &cal));
    CHECK(cal.availVisibleHeap == 251 && cal.availLocalRAM == 251 + cal.availInvisibleHeap);
}

SCENARIO(a_slow_watcher_gets_the_latest)
{
    gpupool_memory_stats slow = {.struct_size = sizeof slow}, quick = slow;
    gpupool_watch *slow_watch, *quick_watch;
    connect_and_lease();
    OK(gpupool_watch_open(client, 0, 0, &slow_watch));
    OK(gpupool_watch_open(client, 0, 0, &quick_watch));
    OK(gpupool_watch_next(slow_watch, 0, &slow));
    FAILS(gpupool_watch_next(slow_watch, 300, &slow), DEADLINE_EXCEEDED, "no change");

    /* The quick one shows that each change has been sent. */
    for (uint64_t count = 1; count <= 6; count++) {
        allocate(1);
        while (quick.num_allocs < count)
            OK(gpupool_watch_next(quick_watch, 0, &quick));
    }
    OK(gpupool_watch_next(slow_watch, 0, &slow));
    CHECK(slow.num_allocs >= 5);

    ask("restart_server");
    FAILS(gpupool_watch_next(quick_watch, 0, &quick), UNAVAILABLE, "");
    OK(gpupool_watch_next(quick_watch, 0, &quick));
    CHECK(quick.num_allocs == 0);
    gpupool_watch_close(slow_watch);
    gpupool_watch_close(quick_watch);
}
