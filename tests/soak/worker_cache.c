/* What the worker does with the cache. All workers use the same keys, and a key's value follows
 * from its number, so any of them can check what another has put. A miss is always allowed. */
#include "tests/soak/worker.h"

#define NAMESPACE "soak"

/* Of the 2^12 keys, the lower ones are used more, so that even a short run has hits. */
enum { KEY_BITS = 12, MAX_ITEMS = 6, LARGE_ONE_IN = 12 };

struct batch {
    size_t count;
    uint64_t numbers[MAX_ITEMS];
    gpupool_cache_item items[MAX_ITEMS];
    gpupool_cache_piece pieces[MAX_ITEMS][2];
};

static size_t value_size(uint64_t number)
{
    uint64_t mixed = (number + 1) * UINT64_C(0x9E3779B97F4A7C15) >> 24;
    return 1 + mixed % (number % LARGE_ONE_IN == 3 ? 3 * MIB : UINT64_C(1) << number % 18);
}

/* Each item gets two pieces, which hold its value or other bytes. */
static void open_batch(struct batch *batch, bool has_values)
{
    batch->count = 1 + random_below(MAX_ITEMS);
    for (size_t i = 0; i < batch->count; i++) {
        uint64_t number = random_below(UINT64_C(2) << random_below(KEY_BITS));
        size_t size = value_size(number), cut = random_below(size + 1);
        uint8_t *bytes = random_bytes(size, has_values ? number : ~number);
        batch->numbers[i] = number;
        batch->pieces[i][0] = (gpupool_cache_piece){bytes, cut};
        batch->pieces[i][1] = (gpupool_cache_piece){bytes + cut, size - cut};
        batch->items[i] = (gpupool_cache_item){.key = &batch->numbers[i],
                                               .key_size = sizeof number,
                                               .pieces = batch->pieces[i],
                                               .piece_count = COUNT_OF(batch->pieces[i])};
    }
}

/* Whether any item was ok. */
static bool close_batch(struct batch *batch)
{
    bool is_any_ok = false;
    for (size_t i = 0; i < batch->count; i++) {
        is_any_ok = is_any_ok || batch->items[i].ok;
        free(batch->pieces[i][0].data);
        free(batch->items[i].value);
    }
    return is_any_ok;
}

static void put(void)
{
    struct batch batch;
    open_batch(&batch, true);
    OK(gpupool_cache_put(client, NAMESPACE, batch.items, batch.count));
    puts(close_batch(&batch) ? "step cache-put" : "step cache-refusal");
}

static void get(void)
{
    struct batch batch;
    bool fills_pieces = random_below(2);
    open_batch(&batch, false);
    if (fills_pieces)
        OK(gpupool_cache_get_into(client, NAMESPACE, batch.items, batch.count));
    else
        OK(gpupool_cache_get(client, NAMESPACE, batch.items, batch.count));
    for (size_t i = 0; i < batch.count; i++) {
        const gpupool_cache_item *item = &batch.items[i];
        if (!item->ok)
            continue;
        size_t size = value_size(batch.numbers[i]);
        uint8_t *wanted = random_bytes(size, batch.numbers[i]);
        CHECK(item->value_size == size);
        CHECK(memcmp(fills_pieces ? batch.pieces[i][0].data : item->value, wanted, size) == 0);
        free(wanted);
    }
    puts(close_batch(&batch) ? "step cache-hit" : "step cache-miss");
}

static void delete_keys(void)
{
    struct batch batch;
    open_batch(&batch, false);
    OK(gpupool_cache_delete(client, NAMESPACE, batch.items, batch.count));
    if (close_batch(&batch))
        puts("step cache-delete");
}

void take_cache_step(void)
{
    static void (*const steps[])(void) = {put, put, put, get, get, get, get, delete_keys};
    steps[random_below(COUNT_OF(steps))]();
}
