/* Leases, and servers that stop, die or come late. */
#include <sys/wait.h>
#include <unistd.h>

#include "tests/programs/scenario.h"

static bool is_lost(gpupool_lease *which)
{
    gpupool_error *error = gpupool_lease_check(which);
    bool result = error != NULL;
    gpupool_error_free(error);
    return result;
}

SCENARIO(leases_are_renewed_in_the_background)
{
    gpupool_lease *many[200];
    gpupool_label labels[] = {{"job", "mine"}, {"host", "renamed"}};
    gpupool_lease_options options = {sizeof options, .ttl_ms = 2000, .labels = labels,
                                     .label_count = 2};
    connect_and_lease();
    for (size_t i = 0; i < COUNT_OF(many); i++)
        OK(gpupool_lease_acquire(client, 0, &options, &many[i]));
    ask("outlast_two_ttls");
    for (size_t i = 0; i < COUNT_OF(many); i++)
        CHECK(!is_lost(many[i]));
}

SCENARIO(a_paused_client_learns_that_its_lease_expired)
{
    char byte;
    void *out;
    connect_and_lease();
    char *block = allocate(MIB);
    ask("pause_me_until_my_lease_ends");
    FAILS(gpupool_read(client, &byte, block, 1), LEASE_LOST, "expired");
    FAILS(gpupool_alloc(lease, 1, NULL, &out), LEASE_LOST, "its TTL is 2s");
    OK(gpupool_free(client, block));
    OK(gpupool_lease_release(lease));
}

SCENARIO(a_stopped_server_gives_errors_and_leaks_nothing)
{
    const size_t size = 64 * MIB;
    gpupool_memory_stats ignored = {.struct_size = sizeof ignored};
    gpupool_lease *never;
    uint8_t *data = random_bytes(size, 1);
    void *out;
    connect_and_lease();
    char *kept = allocate(size), *scratch = allocate(size), *doomed = allocate(MIB);
    OK(gpupool_write(client, kept, data, size));

    ask("pause_server");
    FAILS(gpupool_alloc(lease, MIB, NULL, &out), DEADLINE_EXCEEDED, "did not answer within 1s");
    FAILS(gpupool_write(client, scratch, data, size), DEADLINE_EXCEEDED, "did not answer");
    FAILS(gpupool_read(client, &out, kept, sizeof out), DEADLINE_EXCEEDED, "did not answer");
    OK(gpupool_free(client, doomed));
    FAILS(gpupool_lease_acquire(client, 0, NULL, &never), DEADLINE_EXCEEDED, "did not answer");
    FAILS(gpupool_get_memory_stats(client, 0, &ignored), DEADLINE_EXCEEDED, "did not answer");
    CHECK(!is_lost(lease));
    ask("resume_server");

    WAIT_UNTIL(stats().active_bytes == 2 * size);
    CHECK(device_holds(kept, data, size));
    ask("expect_one_lease");
    free(data);
}

SCENARIO(a_restart_loses_leases_and_new_ones_work_at_once)
{
    gpupool_device_properties properties = {.struct_size = sizeof properties};
    char byte = 1;
    connect_and_lease();
    char *old = allocate(MIB);
    OK(gpupool_write(client, old, &byte, 1));
    ask("restart_server");
    FAILS(gpupool_write(client, old, &byte, 1), LEASE_LOST, "the server restarted");
    OK(gpupool_lease_acquire(client, 0, NULL, &lease));
    char *fresh = allocate(MIB);
    CHECK(fresh != old && device_holds(fresh, "", 1));
    OK(gpupool_free(client, old));

    ask("kill_server");
    FAILS(gpupool_read(client, &byte, fresh, 1), UNAVAILABLE, "is gpupoold running?");
    OK(gpupool_get_device_properties(client, 0, &properties));
    CHECK(properties.uuid[0] && strstr(properties.unavailable_reason, "cannot reach"));
    CHECK(!is_lost(lease));
    ask("restart_server");
    WAIT_UNTIL(is_lost(lease));
    FAILS(gpupool_lease_check(lease), LEASE_LOST, "the server restarted");
}

SCENARIO(a_late_server_keeps_its_ordinal)
{
    gpupool_device_properties first = {.struct_size = sizeof first}, third = first;
    size_t count, ordinal;
    OK(gpupool_connect(NULL, NULL, &client));
    OK(gpupool_device_count(client, &count));
    OK(gpupool_get_device_properties(client, 0, &first));
    CHECK(count == 2 && first.kind == GPUPOOL_DEVICE_UNKNOWN && first.unavailable_reason[0]);
    FAILS(gpupool_lease_acquire(client, 0, NULL, &lease), UNAVAILABLE, first.server);

    ask("restart_server");
    OK(gpupool_lease_acquire(client, 0, NULL, &lease));
    OK(gpupool_device_count(client, &count));
    OK(gpupool_get_device_properties(client, 0, &first));
    OK(gpupool_get_device_properties(client, 2, &third));
    CHECK(count == 3 && first.index == 0 && !first.unavailable_reason[0]);
    CHECK(third.index == 1 && strcmp(third.server, first.server) == 0);
    OK(gpupool_device_find(client, third.uuid, &ordinal));
    CHECK(ordinal == 2);
    FAILS(gpupool_device_find(client, "0", &ordinal), INVALID_ARGUMENT, "by its UUID");
    FAILS(gpupool_device_find(client, "GPU-0", &ordinal), NOT_FOUND, "GPU-0");
}

SCENARIO(a_forked_child_fails_at_once_and_frees_nothing)
{
    const clika_rt_api *rt = gpupool_clika_rt_api(CLIKA_RT_API_VERSION);
    clika_rt_device device;
    void *out;
    int status;
    connect_and_lease();
    char *block = allocate(MIB);
    OK(rt->device_at(0, &device));
    OK(rt->allocate(device, MIB, &out));
    pid_t child = fork();
    if (child == 0) {
        FAILS(gpupool_free(client, block), FORKED, "forked");
        FAILS(gpupool_lease_release(lease), FORKED, "forked");
        FAILS(rt->allocate(device, 1, &out), FORKED, "forked");
        gpupool_disconnect(client);
        exit(0);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    CHECK(stats().active_bytes == 2 * MIB && device_holds(block, "", 1));
}

SCENARIO(a_slow_link_keeps_its_leases)
{
    gpupool_lease *brief;
    connect_and_lease();
    OK(gpupool_lease_acquire(
        client, 0, &(gpupool_lease_options){sizeof(gpupool_lease_options), .ttl_ms = 1000},
        &brief));
    ask("outlast_the_ttl");
    allocate(1);
}

SCENARIO(failed_calls_are_tidied_one_by_one)
{
    void *out;
    connect_and_lease();
    char *doomed = allocate(1);
    ask("cut");
    for (int i = 0; i < 20; i++)
        FAILS(gpupool_alloc(lease, 100 * MIB, NULL, &out), UNAVAILABLE, "cannot reach");
    OK(gpupool_free(client, doomed));
    FAILS(gpupool_trim(client, 0, NULL), UNAVAILABLE, "cannot reach");
    ask("mend");
    WAIT_UNTIL(stats().active_bytes == 0);
    CHECK(stats().num_oom == 0 && stats().peak_active_bytes <= 100 * MIB + 256);
}

SCENARIO(a_replaced_device_is_appended)
{
    size_t count;
    connect_and_lease();
    ask("replace_gpu");
    FAILS(gpupool_lease_acquire(client, 0, NULL, &lease), NOT_FOUND, "there is no device");
    OK(gpupool_device_count(client, &count));
    CHECK(count == 2);
    OK(gpupool_lease_acquire(client, 1, NULL, &lease));
}

SCENARIO(the_librarys_threads_take_no_signals)
{
    connect_and_lease();
    OK(gpupool_write(client, allocate(1), "x", 1));
    ask("look_at_threads");
}
