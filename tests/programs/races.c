/* Many clients that want more than a fleet has. */
#include <pthread.h>
#include <stdatomic.h>
#include <sys/resource.h>

#include "tests/programs/scenario.h"

enum { DEVICES = 32, RACERS = 64, REQUESTS = 2, RIVALS = 8, RIVAL_ROUNDS = 10 };
#define DEVICE_BYTES (64 * MIB)

static pthread_barrier_t barrier;
/* By ordinal, which all clients share as they have one list of servers. Raised after a grant and
 * lowered before a release, so it never overstates. */
static _Atomic uint64_t granted[DEVICES];
static _Atomic unsigned wins, refusals;

static void run_threads(size_t count, void *(*run)(void *))
{
    struct rlimit files;
    CHECK(getrlimit(RLIMIT_NOFILE, &files) == 0);
    files.rlim_cur = files.rlim_max;
    CHECK(setrlimit(RLIMIT_NOFILE, &files) == 0);

    pthread_t threads[RACERS];
    size_t numbers[RACERS];
    pthread_barrier_init(&barrier, NULL, (unsigned)count);
    for (size_t i = 0; i < count; i++) {
        numbers[i] = i;
        CHECK(pthread_create(&threads[i], NULL, run, &numbers[i]) == 0);
    }
    for (size_t i = 0; i < count; i++)
        pthread_join(threads[i], NULL);
}

/* NULL if it was refused. */
static gpupool_lease *try_reserve(gpupool_client *own, uint64_t size)
{
    gpupool_lease *won = NULL;
    gpupool_error *error = gpupool_reserve(own, size, NULL, NULL, &won);
    if (error) {
        FAILS(error, OUT_OF_MEMORY, "cannot reserve");
        return NULL;
    }
    CHECK(atomic_fetch_add(&granted[gpupool_lease_device(won)], size) + size <= DEVICE_BYTES);
    return won;
}

static void use_and_release(gpupool_client *own, gpupool_lease *won, uint64_t size)
{
    void *block = NULL;
    OK(gpupool_alloc(won, size, NULL, &block));
    OK(gpupool_fill(own, (char *)block + size - 1, 1, 1));
    granted[gpupool_lease_device(won)] -= size;
    OK(gpupool_lease_release(won));
}

/* Takes all that it can get without a reservation, and keeps it until the lease ends. */
static gpupool_lease *grab(gpupool_client *own, size_t device)
{
    gpupool_lease *plain = NULL;
    OK(gpupool_lease_acquire(own, device, NULL, &plain));
    gpupool_error *error = NULL;
    for (void *block; !error;)
        error = gpupool_alloc(plain, 6 * MIB, NULL, &block);
    FAILS(error, OUT_OF_MEMORY, "");
    return plain;
}

static void *race(void *argument)
{
    size_t number = *(size_t *)argument;
    gpupool_client *own = NULL;
    gpupool_lease *won[REQUESTS];
    /* From 2 to 32 MiB and the rest of a device's worth, so that all ask for twice the fleet. */
    uint64_t first = (1 + number * 7 % 16) * 2 * MIB;
    uint64_t sizes[REQUESTS] = {first, DEVICE_BYTES - first};
    OK(gpupool_connect(NULL, NULL, &own));
    pthread_barrier_wait(&barrier);
    for (size_t i = 0; i < REQUESTS; i++)
        won[i] = try_reserve(own, sizes[i]);
    pthread_barrier_wait(&barrier);

    /* Room has only shrunk so far, so a device that has it now had it at the refusal. */
    for (size_t i = 0; i < REQUESTS; i++) {
        wins += won[i] != NULL;
        refusals += !won[i];
        for (size_t device = 0; !won[i] && device < DEVICES; device++)
            CHECK(granted[device] + sizes[i] > DEVICE_BYTES);
    }
    pthread_barrier_wait(&barrier);

    gpupool_lease *plain = grab(own, number % DEVICES);
    for (size_t i = 0; i < REQUESTS; i++)
        if (won[i] || (won[i] = try_reserve(own, sizes[i])))
            use_and_release(own, won[i], sizes[i]);
    OK(gpupool_lease_release(plain));
    gpupool_disconnect(own);
    return NULL;
}

SCENARIO(racers_want_twice_the_fleet)
{
    run_threads(RACERS, race);
    CHECK(wins >= DEVICES && refusals > 0);
}

/* The fleet has three devices, so of requests for two whole ones exactly one can win. */
static void *rival(void *argument)
{
    gpupool_client *own = NULL;
    gpupool_fit_options options = {.struct_size = sizeof options, .count = 2};
    (void)argument;
    OK(gpupool_connect(NULL, NULL, &own));
    for (unsigned round = 1; round <= RIVAL_ROUNDS; round++) {
        gpupool_lease *won[2] = {0};
        pthread_barrier_wait(&barrier);
        gpupool_error *error = gpupool_reserve(own, DEVICE_BYTES, &options, NULL, won);
        wins += !error;
        CHECK(!error == !!won[0] && !error == !!won[1]);
        if (error)
            FAILS(error, OUT_OF_MEMORY, "on each of 2 devices");
        pthread_barrier_wait(&barrier);
        CHECK(wins == round);
        OK(gpupool_lease_release(won[0]));
        OK(gpupool_lease_release(won[1]));
    }
    gpupool_disconnect(own);
    return NULL;
}

SCENARIO(one_of_the_rivals_for_several_devices_wins)
{
    run_threads(RIVALS, rival);
}
