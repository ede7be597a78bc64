#include "tests/bench/programs/worker.h"

#include <errno.h>
#include <poll.h>
#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/mman.h>
#include <sys/stat.h>

#include "common/base.h"

void fail(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    (void)fprintf(stderr, "%s: ", program_invocation_short_name);
    (void)vfprintf(stderr, format, arguments);
    (void)fputc('\n', stderr);
    va_end(arguments);
    _Exit(1);
}

void answer(uint64_t number)
{
    printf("%" PRIu64 " ", number);
}

void worker_serve(const struct verb *verbs)
{
    /* Unbuffered, so that poll sees every line that is waiting. */
    MUST(setvbuf(stdin, NULL, _IONBF, 0) == 0);
    for (char line[128]; fgets(line, sizeof line, stdin);) {
        char *argument = line + strcspn(line, " \n");
        uint64_t number = strtoull(argument, NULL, 10);
        *argument = '\0';
        if (!line[0])
            continue;
        const struct verb *verb = verbs;
        while (verb->name && strcmp(verb->name, line) != 0)
            verb++;
        if (!verb->name)
            fail("there is no verb %s", line);
        verb->run(number);
        MUST(puts("") >= 0 && fflush(stdout) == 0);
    }
}

bool worker_is_interrupted(void)
{
    return poll(&(struct pollfd){.events = POLLIN}, 1, 0) > 0;
}

void *must_allocate(size_t size)
{
    void *memory = calloc(1, size);
    MUST(memory);
    return memory;
}

uint8_t *warm_memory(size_t size)
{
    void *memory = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
    MUST(memory != MAP_FAILED);
    (void)madvise(memory, size, MADV_HUGEPAGE);
    return memset(memory, 1, size);
}

char *read_file(const char *path, size_t *out_size)
{
    struct stat status;
    FILE *file = fopen(path, "re");
    if (!file || fstat(fileno(file), &status) != 0)
        fail("cannot open %s: %s", path, strerror(errno));
    size_t size = (size_t)status.st_size;
    char *text = must_allocate(size + 1);
    MUST(fread(text, 1, size, file) == size && fclose(file) == 0);
    if (out_size)
        *out_size = size;
    return text;
}

uint64_t random_below(uint64_t bound)
{
    static uint64_t state = 1;
    state = state * UINT64_C(6364136223846793005) + UINT64_C(1442695040888963407);
    return (state >> 32) % bound;
}
