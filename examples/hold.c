/* Holds memory on the first device until it is killed. Usage: hold MEBIBYTES */
#include <gpupool/gpupool.h>
#include <stdio.h>
#include <stdlib.h>
#include <unistd.h>

static void check(gpupool_error *error)
{
    if (error) {
        (void)fprintf(stderr, "hold: %s\n", gpupool_error_message(error));
        gpupool_error_free(error);
        exit(1);
    }
}

int main(int argc, char **argv)
{
    size_t mebibytes = argc > 1 ? strtoul(argv[1], NULL, 10) : 1;
    gpupool_alloc_options options = {.struct_size = sizeof options, .label = "held for show"};
    gpupool_client *client;
    gpupool_lease *lease;
    void *memory;

    check(gpupool_connect(NULL, NULL, &client));
    check(gpupool_lease_acquire(client, 0, NULL, &lease));
    check(gpupool_alloc(lease, mebibytes << 20, &options, &memory));
    printf("holding %zu MiB\n", mebibytes);
    (void)fflush(stdout);

    /* The library renews the lease meanwhile. */
    for (;;) {
        sleep(1);
        check(gpupool_lease_check(lease));
    }
}
