#include "tests/sim/runs.h"

#include "tests/sim/sim.h"

static void append(struct runs *runs, struct run run)
{
    if (runs->count && runs->items[runs->count - 1].value == run.value)
        runs->count--;
    if (runs->count == runs->capacity) {
        runs->capacity = 2 * runs->capacity + 4;
        runs->items = own_resize(runs->items, runs->capacity * sizeof run);
    }
    runs->items[runs->count++] = run;
}

void runs_init(struct runs *runs, uint64_t size, int value)
{
    *runs = (struct runs){0};
    append(runs, (struct run){size, value});
}

void runs_destroy(struct runs *runs)
{
    own_resize(runs->items, 0);
    *runs = (struct runs){0};
}

void runs_set(struct runs *runs, uint64_t start, uint64_t size, int value)
{
    if (size == 0)
        return;
    struct runs result = {0};
    EXPECT(start + size <= runs->items[runs->count - 1].end);
    for (uint64_t i = 0, at = 0; at < start; at = runs->items[i++].end)
        append(&result, (struct run){min_u64(runs->items[i].end, start), runs->items[i].value});
    append(&result, (struct run){start + size, value});
    for (size_t i = 0; i < runs->count; i++)
        if (runs->items[i].end > start + size)
            append(&result, runs->items[i]);
    runs_destroy(runs);
    *runs = result;
}

struct run runs_at(const struct runs *runs, uint64_t offset)
{
    size_t low = 0, high = runs->count - 1;
    while (low < high) {
        size_t middle = (low + high) / 2;
        if (runs->items[middle].end <= offset)
            low = middle + 1;
        else
            high = middle;
    }
    return runs->items[low];
}
