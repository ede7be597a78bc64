/* A worker holds one side of a comparison. A script sends it a line such as "call 1000", and it
 * answers with one line of numbers. Times are in nanoseconds. Any failure ends the process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <stdint.h>

struct verb {
    const char *name;
    void (*run)(uint64_t argument);
};

/* Until stdin ends. The last verb has no name. */
void worker_serve(const struct verb *verbs);
void answer(uint64_t number);
/* Whether the script has sent its next line. */
bool worker_is_interrupted(void);

__attribute__((noreturn, format(printf, 1, 2))) void fail(const char *format, ...);
#define MUST(holds) ((holds) ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, #holds))

/* Zeroed. */
void *must_allocate(size_t size);
/* Every page of it has been written. They are huge pages, where the system has those. */
uint8_t *warm_memory(size_t size);
/* With a NUL after it. The size may be NULL. */
char *read_file(const char *path, size_t *out_size);
/* The same sequence in every run. */
uint64_t random_below(uint64_t bound);
