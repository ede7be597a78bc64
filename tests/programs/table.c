/* The clika_rt table. */
#include <stdio.h>

#include "common/counters.h"
#include "common/properties.h"
#include "tests/programs/scenario.h"

static const clika_rt_api *rt;
static clika_rt_device device;

static void open_table(void)
{
    CHECK(!gpupool_clika_rt_api(CLIKA_RT_API_VERSION + 1));
    CHECK((rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION)));
    OK(rt->device_at(0, &device));
}

/* Prints what every slot says as "name=value", for the test to compare with the wire. */
SCENARIO(the_table_reports)
{
    clika_rt_device_properties *p;
    clika_rt_memory_stats counters;
    char text[512];
    size_t size;
    void *block;
    open_table();
    OK(rt->get_device_properties(device, &p));
    OK(rt->allocate(device, 1000, &block));
    OK(rt->memory_stats(device, &counters));
#define PRINT_TEXT(name, bytes) \
    size = sizeof text; \
    CHECK(rt->device_properties_##name(p, text, &size) == CLIKA_RT_OK && \
          size == strlen(text) + 1); \
    printf(#name "=%s\n", text);
#define PRINT_NUMBER(name, ...) \
    printf(#name "=%" PRIu64 "\n", (uint64_t)rt->device_properties_##name(p));
#define PRINT_COUNTER(name, ...) printf(#name "=%" PRIu64 "\n", counters.name);
    TEXT_PROPERTIES(PRINT_TEXT)
    NUMBER_PROPERTIES(PRINT_NUMBER)
    FLAG_PROPERTIES(PRINT_NUMBER)
    PRINT_NUMBER(kind)
    CLIKA_COUNTERS(PRINT_COUNTER)
    rt->device_properties_free(p);
    ask("compare");
}

SCENARIO(table_strings_and_bad_handles)
{
    clika_rt_device_properties *p;
    clika_rt_memory_stats counters;
    char text[8] = "#######";
    size_t needed = 0, size = 4;
    void *out = text;
    open_table();
    OK(rt->get_device_properties(device, &p));
    CHECK(rt->device_properties_uuid(p, NULL, &needed) == CLIKA_RT_OK && needed == 41);
    CHECK(rt->device_properties_uuid(p, text, &size) == CLIKA_RT_BUFFER_TOO_SMALL && size == 41);
    CHECK(strlen(text) == 3 && text[4] == '#');
    size = 0;
    CHECK(rt->device_properties_uuid(p, text + 4, &size) == CLIKA_RT_BUFFER_TOO_SMALL &&
          text[4] == '#');
    CHECK(rt->device_properties_name(p, text, NULL) == CLIKA_RT_INVALID_ARGUMENT);
    rt->device_properties_free(p);
    rt->device_properties_free(NULL);

    FAILS(rt->device_at(99, &device), NOT_FOUND, "no such device");
    FAILS(rt->memory_stats(0, &counters), NOT_FOUND, "no such device");
    FAILS(rt->allocate(UINT64_MAX, 1, &out), NOT_FOUND, "no such device");
    FAILS(rt->allocate(device, 1, NULL), INVALID_ARGUMENT, "NULL");
    OK(rt->allocate(device, 0, &out));
    CHECK(out == NULL);
    OK(rt->deallocate(NULL));
}

SCENARIO(the_table_outlives_a_lost_lease)
{
    void *old, *fresh;
    uint8_t byte = 0;
    open_table();
    OK(rt->allocate(device, MIB, &old));
    ask("release_all_leases");
    OK(rt->allocate(device, MIB, &fresh));
    FAILS(rt->copy_to_host(&byte, old, 1), LEASE_LOST, "ended on the server");
    OK(rt->fill(fresh, 9, MIB));
    OK(rt->copy_to_host(&byte, (char *)fresh + MIB - 1, 1));
    CHECK(byte == 9);
    OK(rt->deallocate(old));
    FAILS(rt->deallocate(old), INVALID_POINTER, "freed already");
}

enum { KEPT_BYTES = 16 * MIB };
static void *kept;

static void save_at_exit(void)
{
    /* So large a copy needs a new connection. */
    static char bytes[KEPT_BYTES];
    OK(rt->copy_to_host(bytes, kept, sizeof bytes));
    CHECK(bytes[0] == 5 && bytes[KEPT_BYTES - 1] == 5);
    OK(rt->allocate(device, 1, &kept));
}

SCENARIO(exit_handlers_still_have_their_memory)
{
    CHECK(atexit(save_at_exit) == 0);
    open_table();
    OK(rt->allocate(device, KEPT_BYTES, &kept));
    OK(rt->fill(kept, 5, KEPT_BYTES));
}
