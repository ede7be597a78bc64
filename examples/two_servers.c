/* With the clika_rt table alone: lists the devices of GPUPOOL_SERVERS, copies 1 GiB to the first
 * and on to the last, and reads it back. */
#include <gpupool/clika_rt.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

static const clika_rt_api *rt;

static void check(clika_rt_error *error)
{
    if (error) {
        (void)fprintf(stderr, "two_servers: %s\n", rt->error_message(error));
        rt->error_free(error);
        exit(1);
    }
}

static clika_rt_device describe(size_t ordinal)
{
    clika_rt_device device;
    clika_rt_device_properties *properties;
    char name[256], server[320];
    size_t name_size = sizeof name, server_size = sizeof server;

    check(rt->device_at(ordinal, &device));
    check(rt->get_device_properties(device, &properties));
    rt->device_properties_name(properties, name, &name_size);
    rt->device_properties_server(properties, server, &server_size);
    printf("device %zu: %s at %s\n", ordinal, name, server);
    rt->device_properties_free(properties);
    return device;
}

static uint64_t word_at(size_t index)
{
    return (index + 1) * UINT64_C(0x9E3779B97F4A7C15);
}

int main(void)
{
    const size_t size = (size_t)1 << 30, word_count = size / sizeof(uint64_t);
    size_t count;
    rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    check(rt->device_count(&count));
    clika_rt_device first = describe(0), last = first;
    for (size_t i = 1; i < count; i++)
        last = describe(i);

    void *on_first, *on_last;
    check(rt->allocate(first, size, &on_first));
    check(rt->allocate(last, size, &on_last));

    uint64_t *words = malloc(size);
    if (!words)
        return 1;
    for (size_t i = 0; i < word_count; i++)
        words[i] = word_at(i);
    check(rt->copy_to_device(on_first, words, size));
    check(rt->copy_device_to_device(on_last, on_first, size));
    memset(words, 0, size);
    check(rt->copy_to_host(words, on_last, size));

    size_t wrong = 0;
    for (size_t i = 0; i < word_count; i++)
        wrong += words[i] != word_at(i);
    puts(wrong ? "the data has changed" : "1 GiB came back unchanged");
    free(words);
    check(rt->deallocate(on_first));
    check(rt->deallocate(on_last));
    return wrong != 0;
}
