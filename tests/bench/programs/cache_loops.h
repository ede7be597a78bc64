/* The timed loops of a cache, which gpupool and Valkey share. Keys are numbered in the order in
 * which they are put. The verbs:
 *
 *   resize SIZE   sets the size of the values, and checks that some come back as they went
 *   batch COUNT   sets the number of keys in a batch
 *   put COUNT     puts so many batches of new keys; answers the time and the values stored
 *   get COUNT     gets the newest batches; answers the time and the values found
 *   get_any COUNT, find_any COUNT   the same for keys drawn from all that were put */
#pragma once

#include "tests/bench/programs/worker.h"

enum { KEY_BYTES = 64, MOST_KEYS = 4096 };

struct batch {
    size_t count, value_bytes;
    char keys[MOST_KEYS][KEY_BYTES];
    uint8_t *values; /* End to end. */
};

/* Each gives the number of keys for which it succeeded. */
typedef size_t batch_action(const struct batch *batch);
struct cache_contender {
    batch_action *put, *get, *find;
};

void cache_serve(struct cache_contender contender);
