/* The contents of some memory, as runs of equal bytes. */
#pragma once

#include "common/base.h"

enum { GARBAGE = 256 };

struct run {
    uint64_t end;
    int value; /* A byte, or GARBAGE. */
};

struct runs {
    struct run *items;
    size_t count, capacity;
};

void runs_init(struct runs *runs, uint64_t size, int value);
void runs_destroy(struct runs *runs);
void runs_set(struct runs *runs, uint64_t start, uint64_t size, int value);
struct run runs_at(const struct runs *runs, uint64_t offset);
