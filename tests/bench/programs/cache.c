/* gpupool's cache, through the public header alone. The environment names the servers. */
#include <gpupool/gpupool.h>

#include "tests/bench/programs/cache_loops.h"

typedef gpupool_error *cache_call(gpupool_client *client, const char *name_space,
                                  gpupool_cache_item *items, size_t count);

static gpupool_client *client;

static void ok(gpupool_error *error)
{
    if (error)
        fail("%s", gpupool_error_message(error));
}

static size_t run(cache_call *call, const struct batch *batch)
{
    static gpupool_cache_item items[MOST_KEYS];
    static gpupool_cache_piece pieces[MOST_KEYS];
    for (size_t i = 0; i < batch->count; i++) {
        pieces[i] =
            (gpupool_cache_piece){batch->values + i * batch->value_bytes, batch->value_bytes};
        items[i] = (gpupool_cache_item){
            .key = batch->keys[i], .key_size = KEY_BYTES, .pieces = &pieces[i], .piece_count = 1};
    }
    ok(call(client, "benchmark", items, batch->count));
    size_t successes = 0;
    for (size_t i = 0; i < batch->count; i++)
        successes += items[i].ok;
    return successes;
}

static size_t put(const struct batch *batch)
{
    return run(gpupool_cache_put, batch);
}

static size_t get(const struct batch *batch)
{
    return run(gpupool_cache_get_into, batch);
}

static size_t find(const struct batch *batch)
{
    return run(gpupool_cache_contains, batch);
}

int main(void)
{
    ok(gpupool_connect(NULL, NULL, &client));
    cache_serve((struct cache_contender){put, get, find});
    gpupool_disconnect(client);
}
