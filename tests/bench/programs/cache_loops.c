#include "tests/bench/programs/cache_loops.h"

#include <stdio.h>
#include <string.h>

#include "common/base.h"

#define MOST_BATCH_BYTES (128 * MIB)

static struct cache_contender cache;
static struct batch batch = {.count = 1};
static uint64_t put_count;

static void name_key(size_t index, uint64_t number)
{
    char text[KEY_BYTES + 1];
    MUST(snprintf(text, sizeof text, "model@1@0@%0*" PRIx64, KEY_BYTES - 10, number) == KEY_BYTES);
    memcpy(batch.keys[index], text, KEY_BYTES);
}

/* Without a `first` number, the keys are drawn at random. */
static void time_batches(batch_action *act, uint64_t batch_count, uint64_t *first)
{
    uint64_t elapsed = 0, successes = 0;
    MUST(batch.count <= MOST_KEYS && batch.count * batch.value_bytes <= MOST_BATCH_BYTES);
    for (; batch_count; batch_count--) {
        for (size_t i = 0; i < batch.count; i++)
            name_key(i, first ? (*first)++ : random_below(put_count));
        uint64_t began = monotonic_ns();
        successes += act(&batch);
        elapsed += monotonic_ns() - began;
    }
    answer(elapsed);
    answer(successes);
}

static void put(uint64_t count)
{
    time_batches(cache.put, count, &put_count);
}

static void get(uint64_t count)
{
    MUST(count * batch.count <= put_count);
    time_batches(cache.get, count, &(uint64_t){put_count - count * batch.count});
}

static void get_any(uint64_t count)
{
    time_batches(cache.get, count, NULL);
}

static void find_any(uint64_t count)
{
    time_batches(cache.find, count, NULL);
}

static void set_batch(uint64_t count)
{
    batch.count = count;
}

static void resize(uint64_t size)
{
    /* An odd period, so that a piece in the wrong place shows. */
    enum { PERIOD = 251 };
    batch.count = 1;
    batch.value_bytes = size;
    name_key(0, put_count++);
    for (size_t i = 0; i < size; i++)
        batch.values[i] = (uint8_t)(i % PERIOD);
    MUST(cache.put(&batch) == 1);
    memset(batch.values, 0, size);
    MUST(cache.get(&batch) == 1);
    for (size_t i = 0; i < size; i++)
        MUST(batch.values[i] == i % PERIOD);
}

void cache_serve(struct cache_contender contender)
{
    cache = contender;
    batch.values = warm_memory(MOST_BATCH_BYTES);
    worker_serve((struct verb[]){{"resize", resize},
                                 {"batch", set_batch},
                                 {"put", put},
                                 {"get", get},
                                 {"get_any", get_any},
                                 {"find_any", find_any},
                                 {0}});
}
