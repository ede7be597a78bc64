/* The worker's leases and its pace. SOAK_SEED and SOAK_PACE_MS set it, and it ends with stdin. */
#include "tests/soak/worker.h"

#include <poll.h>
#include <unistd.h>

enum { HANG_SECONDS = 120, STEPS_PER_LEASE = 150, STEPS_PER_CACHE_STEP = 5 };

struct site sites[DEVICES];
static uint64_t random_state, step_began_at;

uint64_t random_below(uint64_t limit)
{
    random_state = random_state * 6364136223846793005 + 1442695040888963407;
    return (random_state >> 24) % limit;
}

bool succeeded_unless(struct site *site, gpupool_status refusal, gpupool_error *error)
{
    gpupool_status status = gpupool_error_status(error);
    if (status != GPUPOOL_OK && status != refusal) {
        bool is_loss = status == GPUPOOL_LEASE_LOST;
        printf("error %s %zu %" PRIu64 " %" PRIu64 " %s\n", gpupool_status_name(status),
               site->device, is_loss ? site->leased_at : step_began_at, monotonic_ns(),
               gpupool_error_message(error));
        if (is_loss)
            site->is_lost = true;
        site->is_doubtful = true;
    }
    gpupool_error_free(error);
    return status == GPUPOOL_OK;
}

bool succeeded(struct site *site, gpupool_error *error)
{
    return succeeded_unless(site, GPUPOOL_OK, error);
}

static void leave(struct site *site)
{
    for (size_t i = 0; i < BLOCKS; i++)
        forget_block(&site->blocks[i]);
    succeeded(site, gpupool_lease_release(site->guest));
    succeeded(site, gpupool_lease_release(site->lease));
    *site = (struct site){.device = site->device};
}

static void settle(struct site *site)
{
    gpupool_lease_options first = {sizeof first, .reserve_bytes = random_below(3) ? 0 : 8 * MIB};
    gpupool_lease_options second = {.struct_size = sizeof second};
    site->leased_at = monotonic_ns();
    if (!succeeded_unless(site, GPUPOOL_OUT_OF_MEMORY,
                          gpupool_lease_acquire(client, site->device, &first, &site->lease)))
        return;
    site->is_doubtful = false;
    site->maps_names = random_below(2);
    second.parent_lease_id = first.reserve_bytes ? gpupool_lease_id(site->lease) : 0;
    if (!succeeded(site, gpupool_lease_acquire(client, site->device, &second, &site->guest)))
        leave(site);
    else
        puts(first.reserve_bytes ? "step reserve" : "step lease");
}

static uint64_t setting(const char *name)
{
    const char *text = getenv(name);
    CHECK(text);
    return strtoull(text, NULL, 10);
}

SCENARIO(worker)
{
    uint64_t pace = setting("SOAK_PACE_MS");
    struct pollfd input = {STDIN_FILENO, POLLIN, 0};
    random_state = setting("SOAK_SEED");
    CHECK(setvbuf(stdout, NULL, _IOLBF, 0) == 0);
    OK(gpupool_connect(NULL, NULL, &client));
    for (size_t i = 0; i < DEVICES; i++)
        sites[i].device = i;

    while (poll(&input, 1, (int)random_below(2 * pace + 1)) <= 0) {
        struct site *site = &sites[random_below(DEVICES)];
        alarm(HANG_SECONDS);
        step_began_at = monotonic_ns();
        if (random_below(STEPS_PER_CACHE_STEP) == 0)
            take_cache_step();
        else if (!site->lease)
            settle(site);
        else if (site->is_lost || !succeeded(site, gpupool_lease_check(site->lease)) ||
                 !succeeded(site, gpupool_lease_check(site->guest)) ||
                 random_below(STEPS_PER_LEASE) == 0)
            leave(site);
        else
            take_step(site);
    }
    for (size_t i = 0; i < DEVICES; i++)
        leave(&sites[i]);
}
