/* The cache: values under keys, in memory that nobody else needs, over all of a client's servers.
 *
 * Keys:    They lie in a namespace of the caller's tenant, whose name has 1 to 512 bytes of text.
 *          A key stands for its content, so the first value that is put under it stays. An entry
 *          needs no lease, and may be evicted at any time.
 * Batches: A batch has any length, and goes to all its servers at once. Nothing orders its items,
 *          or different batches.
 * Failure: The keys of a server that cannot be reached are misses, not errors. A bad item fails the
 *          batch before anything is sent. So does a server that refuses the client's credentials.
 *          If a batch fails, all its items are misses. */
#ifndef GPUPOOL_CACHE_H
#define GPUPOOL_CACHE_H

#include "transfers.h"

#ifdef __cplusplus
extern "C" {
#endif

/* Host memory that holds a part of a value. This struct never grows. An empty piece is skipped. */
typedef struct gpupool_cache_piece {
    void *data;
    size_t size;
} gpupool_cache_piece;

/* One key of a batch. This struct never grows. */
typedef struct gpupool_cache_item {
    const void *key; /* 1 to 512 bytes of any kind. */
    size_t key_size;
    /* For a put the value, of 1 byte to 1 GiB in all, and for a get_into the room for it. */
    const gpupool_cache_piece *pieces;
    size_t piece_count;

    /* The library sets these. */
    uint64_t ok;       /* 1 if it was stored, found or deleted, and 0 for a miss. */
    void *value;       /* What a get found, which the caller ends with free(). Otherwise NULL. */
    size_t value_size; /* Of what a get or a get_into found. Otherwise 0. */
} gpupool_cache_item;

/* An item is ok if its key was present already, too. It is not if there was no room. */
GPUPOOL_FALLIBLE gpupool_cache_put(gpupool_client *client, const char *name_space,
                                   gpupool_cache_item *items, size_t count);

GPUPOOL_FALLIBLE gpupool_cache_get(gpupool_client *client, const char *name_space,
                                   gpupool_cache_item *items, size_t count);

/* A value of another size than the item's pieces is a miss. After a miss they may hold anything. */
GPUPOOL_FALLIBLE gpupool_cache_get_into(gpupool_client *client, const char *name_space,
                                        gpupool_cache_item *items, size_t count);

GPUPOOL_FALLIBLE gpupool_cache_contains(gpupool_client *client, const char *name_space,
                                        gpupool_cache_item *items, size_t count);

/* Like gpupool_cache_contains, and *out gets how many of the leading keys are present. */
GPUPOOL_FALLIBLE gpupool_cache_count_prefix(gpupool_client *client, const char *name_space,
                                            gpupool_cache_item *items, size_t count, size_t *out);

/* It only frees space: a server that it did not reach may serve a key again. */
GPUPOOL_FALLIBLE gpupool_cache_delete(gpupool_client *client, const char *name_space,
                                      gpupool_cache_item *items, size_t count);

/* ---- In the background ---- */

typedef int32_t gpupool_cache_verb;
enum {
    GPUPOOL_CACHE_PUT = 1,
    GPUPOOL_CACHE_GET = 2,
    GPUPOOL_CACHE_GET_INTO = 3,
    GPUPOOL_CACHE_CONTAINS = 4,
    GPUPOOL_CACHE_DELETE = 5,
};

/* Starts a batch and returns at once. The functions of transfers.h poll, cancel and finish it. The
 * items and all that they point to are the library's until it has ended, and never afterwards. */
GPUPOOL_FALLIBLE gpupool_cache_start(gpupool_client *client, gpupool_cache_verb verb,
                                     const char *name_space, gpupool_cache_item *items,
                                     size_t count, gpupool_transfer **out);

#ifdef __cplusplus
}
#endif

#endif
