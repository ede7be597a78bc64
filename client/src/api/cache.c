/* Batches of the cache. */
#include "client/src/api/enter.h"
#include "client/src/cache/batch.h"

static gpupool_error *run(gpupool_client *client, gpupool_cache_verb verb, const char *name_space,
                          gpupool_cache_item *items, size_t count)
{
    return batch_run(client, &(struct request){verb, name_space, items, .count = count});
}

gpupool_error *gpupool_cache_put(gpupool_client *client, const char *name_space,
                                 gpupool_cache_item *items, size_t count)
{
    ENTER(client, name_space && (items || count == 0));
    return run(client, GPUPOOL_CACHE_PUT, name_space, items, count);
}

gpupool_error *gpupool_cache_get(gpupool_client *client, const char *name_space,
                                 gpupool_cache_item *items, size_t count)
{
    ENTER(client, name_space && (items || count == 0));
    return run(client, GPUPOOL_CACHE_GET, name_space, items, count);
}

gpupool_error *gpupool_cache_get_into(gpupool_client *client, const char *name_space,
                                      gpupool_cache_item *items, size_t count)
{
    ENTER(client, name_space && (items || count == 0));
    return run(client, GPUPOOL_CACHE_GET_INTO, name_space, items, count);
}

gpupool_error *gpupool_cache_contains(gpupool_client *client, const char *name_space,
                                      gpupool_cache_item *items, size_t count)
{
    ENTER(client, name_space && (items || count == 0));
    return run(client, GPUPOOL_CACHE_CONTAINS, name_space, items, count);
}

gpupool_error *gpupool_cache_delete(gpupool_client *client, const char *name_space,
                                    gpupool_cache_item *items, size_t count)
{
    ENTER(client, name_space && (items || count == 0));
    return run(client, GPUPOOL_CACHE_DELETE, name_space, items, count);
}

gpupool_error *gpupool_cache_count_prefix(gpupool_client *client, const char *name_space,
                                          gpupool_cache_item *items, size_t count, size_t *out)
{
    ENTER(client, name_space && (items || count == 0) && out);
    TRY(run(client, GPUPOOL_CACHE_CONTAINS, name_space, items, count));
    size_t present = 0;
    while (present < count && items[present].ok)
        present++;
    *out = present;
    return NULL;
}

gpupool_error *gpupool_cache_start(gpupool_client *client, gpupool_cache_verb verb,
                                   const char *name_space, gpupool_cache_item *items, size_t count,
                                   gpupool_transfer **out)
{
    ENTER(client, name_space && (items || count == 0) && out);
    return batch_start(client, &(struct request){verb, name_space, items, .count = count}, out);
}
