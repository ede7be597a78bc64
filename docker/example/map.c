/* Allocates, copies and maps memory on the first device, and holds it until it is stopped. */
#include <gpupool/gpupool.h>
#include <inttypes.h>
#include <signal.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#define SIZE ((size_t)32 << 20)

static volatile sig_atomic_t is_stopping;

static void stop(int signal_number)
{
    (void)signal_number;
    is_stopping = 1;
}

static void fail(const char *message)
{
    (void)fprintf(stderr, "map-example: %s\n", message);
    exit(1);
}

static void check(gpupool_error *error)
{
    if (error)
        fail(gpupool_error_message(error));
}

/* Sends bytes to `pooled`, has the server copy them to `mapped`, and reads them back. */
static void pass_bytes(gpupool_client *client, void *pooled, char *mapped)
{
    static char sent[SIZE], received[SIZE];
    for (size_t i = 0; i < SIZE; i++)
        sent[i] = (char)(i % 127);
    check(gpupool_write(client, pooled, sent, SIZE));
    check(gpupool_copy(client, mapped, pooled, SIZE));

    gpupool_pointer_info info = {.struct_size = sizeof info};
    check(gpupool_get_pointer_info(client, mapped, &info));
    if (info.host_address) {
        /* This process sees what the server wrote, and the server what this process writes. */
        memcpy(mapped + SIZE, mapped, SIZE);
        check(gpupool_read(client, received, mapped + SIZE, SIZE));
        printf("mapped for the CPU at %p\n", info.host_address);
    } else {
        /* This is the address to give to a kernel. */
        check(gpupool_read(client, received, mapped, SIZE));
        printf("mapped for GPU %d at %#" PRIx64 "\n", info.cuda_ordinal, info.gpu_address);
    }
    if (memcmp(sent, received, SIZE) != 0)
        fail("the bytes that came back differ");
}

int main(void)
{
    gpupool_alloc_options options = {.struct_size = sizeof options, .mapped = 1};
    gpupool_client *client;
    gpupool_lease *lease;
    void *pooled, *mapped;

    /* A container's first process gets no signal that it does not handle. */
    (void)signal(SIGTERM, stop);
    (void)signal(SIGINT, stop);

    check(gpupool_connect(NULL, NULL, &client));
    check(gpupool_lease_acquire(client, 0, NULL, &lease));
    check(gpupool_alloc(lease, SIZE, NULL, &pooled));
    check(gpupool_alloc(lease, 2 * SIZE, &options, &mapped));
    pass_bytes(client, pooled, mapped);
    printf("verified; holding %zu MiB\n", 3 * SIZE >> 20);
    (void)fflush(stdout);

    while (!is_stopping) {
        check(gpupool_lease_check(lease));
        sleep(1);
    }
    gpupool_disconnect(client);
    return 0;
}
