#include "tests/programs/scenario.h"

#include <stdio.h>
#include <unistd.h>

gpupool_client *client;
gpupool_lease *lease;

static struct {
    const char *name;
    void (*run)(void);
} scenarios[64];
static size_t scenario_count;

void register_scenario(const char *name, void (*run)(void))
{
    scenarios[scenario_count].name = name;
    scenarios[scenario_count++].run = run;
}

void scenario_fail(const char *file, int line, const char *text)
{
    (void)fprintf(stderr, "%s:%d: %s\n", file, line, text);
    _exit(1);
}

void expect_status(const char *file, int line, void *error, gpupool_status status,
                   const char *words)
{
    char text[2048];
    (void)snprintf(text, sizeof text, "wanted %s \"%s\", got %s \"%s\"",
                   gpupool_status_name(status), words,
                   gpupool_status_name(gpupool_error_status(error)), gpupool_error_message(error));
    if (gpupool_error_status(error) != status || !strstr(gpupool_error_message(error), words))
        scenario_fail(file, line, text);
    gpupool_error_free(error);
}

void nap(void)
{
    usleep(10000);
}

void ask(const char *action)
{
    char answer[8];
    puts(action);
    (void)fflush(stdout);
    CHECK(fgets(answer, sizeof answer, stdin));
}

void connect_and_lease(void)
{
    OK(gpupool_connect(NULL, NULL, &client));
    OK(gpupool_lease_acquire(client, 0, NULL, &lease));
}

char *allocate(size_t size)
{
    void *pointer = NULL;
    OK(gpupool_alloc(lease, size, NULL, &pointer));
    CHECK(pointer);
    return pointer;
}

gpupool_memory_stats stats(void)
{
    gpupool_memory_stats result = {.struct_size = sizeof result};
    OK(gpupool_get_memory_stats(client, 0, &result));
    return result;
}

uint8_t *random_bytes(size_t size, uint64_t seed)
{
    uint64_t *words = malloc(size + sizeof *words);
    CHECK(words);
    for (size_t i = 0; i <= size / sizeof *words; i++)
        words[i] = seed = seed * 6364136223846793005 + 1442695040888963407;
    return (uint8_t *)words;
}

bool device_holds(const void *pointer, const void *expected, size_t size)
{
    uint8_t *found = random_bytes(size, 99);
    OK(gpupool_read(client, found, pointer, size));
    bool is_same = memcmp(found, expected, size) == 0;
    free(found);
    return is_same;
}

int main(int argc, char **argv)
{
    for (size_t i = 0; i < scenario_count; i++) {
        if (argc > 1 && strcmp(argv[1], scenarios[i].name) == 0) {
            alarm(300); /* A scenario that hangs is killed. */
            scenarios[i].run();
            gpupool_disconnect(client);
            return 0;
        }
    }
    (void)fputs("no such scenario\n", stderr);
    return 2;
}
