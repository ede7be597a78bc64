/* A client of leases.py: it holds SOAK_LEASES leases with a block each, and copies until killed. */
#include <unistd.h>

#include "tests/programs/scenario.h"

#define BULK_BYTES (16 * MIB)

SCENARIO(holder)
{
    const char *wanted = getenv("SOAK_LEASES"), *seed = getenv("SOAK_SEED");
    CHECK(wanted && seed);
    size_t count = strtoull(wanted, NULL, 10);
    gpupool_lease **leases = calloc(count, sizeof *leases);
    pid_t script = getppid();
    CHECK(leases);
    OK(gpupool_connect(NULL, NULL, &client));
    char *bulk = NULL;
    for (size_t i = 0; i < count; i++) {
        OK(gpupool_lease_acquire(client, 0, NULL, &leases[i]));
        lease = leases[i];
        if (i == 0)
            bulk = allocate(BULK_BYTES);
        else
            OK(gpupool_fill(client, allocate(4 * KIB), 0xAB, 4 * KIB));
    }

    /* Until it is killed, or the script has gone. */
    for (uint64_t round = strtoull(seed, NULL, 10) << 32; getppid() == script; round++) {
        alarm(300);
        uint8_t *data = random_bytes(BULK_BYTES, round);
        OK(gpupool_write(client, bulk, data, BULK_BYTES));
        CHECK(device_holds(bulk, data, BULK_BYTES));
        free(data);
        for (size_t i = 0; i < count; i++)
            OK(gpupool_lease_check(leases[i]));
    }
    free(leases);
}
