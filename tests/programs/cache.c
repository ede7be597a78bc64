/* Batches of the cache. */
#include <poll.h>

#include "tests/programs/scenario.h"

#define ITEM(text, ...) \
    ((gpupool_cache_item){.key = text, .key_size = sizeof(text) - 1, __VA_ARGS__})

SCENARIO(the_cache_keeps_values_in_pieces)
{
    const size_t size = 3 * MIB;
    uint8_t *value = random_bytes(size, 1), *found = random_bytes(size, 2);
    gpupool_cache_piece given[] = {{value, 5}, {NULL, 0}, {value + 5, size - 5}};
    gpupool_cache_piece room[] = {{found, MIB}, {found + MIB, size - MIB}};
    gpupool_cache_item items[] = {ITEM("a", given, 3), ITEM("b", given, 1), ITEM("c")};
    size_t count = 0;
    OK(gpupool_connect(NULL, NULL, &client));

    FAILS(gpupool_cache_put(client, "model", items, 3), INVALID_ARGUMENT, "item 2: a value must");
    FAILS(gpupool_cache_put(client, NULL, items, 2), INVALID_ARGUMENT, "NULL");
    FAILS(gpupool_cache_get(client, "model", &(gpupool_cache_item){.key_size = 1}, 1),
          INVALID_ARGUMENT, "item 0: its key is NULL");
    FAILS(gpupool_cache_get_into(client, "model", &ITEM("a", NULL, 1), 1), INVALID_ARGUMENT,
          "item 0: its piece 0 is NULL");
    OK(gpupool_cache_put(client, "model", items, 2));
    CHECK(items[0].ok && items[1].ok);
    OK(gpupool_cache_count_prefix(client, "model", items, 3, &count));
    CHECK(count == 2 && !items[2].ok);

    OK(gpupool_cache_get(client, "model", items, 3));
    CHECK(items[0].value_size == size && memcmp(items[0].value, value, size) == 0);
    CHECK(items[1].value_size == 5 && !items[2].ok && !items[2].value);
    free(items[0].value);
    free(items[1].value);

    gpupool_cache_item reads[] = {ITEM("b", room, 2), ITEM("a", room, 2)};
    gpupool_transfer *transfer;
    struct pollfd ended = {.events = POLLIN};
    FAILS(gpupool_cache_start(client, 0, "model", reads, 2, &transfer), INVALID_ARGUMENT, "verb");
    OK(gpupool_cache_start(client, GPUPOOL_CACHE_GET_INTO, "model", reads, 2, &transfer));
    OK(gpupool_transfer_descriptor(transfer, &ended.fd));
    CHECK(poll(&ended, 1, 60000) == 1);
    CHECK(!reads[0].ok && reads[1].ok && !reads[1].value && memcmp(found, value, size) == 0);
    OK(gpupool_transfer_finish(transfer));

    OK(gpupool_cache_delete(client, "model", items, 1));
    CHECK(items[0].ok);
    OK(gpupool_cache_contains(client, "model", items, 2));
    CHECK(!items[0].ok && items[1].ok);
    free(found);
    free(value);
}

/* The timeout is far longer than the test would wait. */
SCENARIO(batches_end_while_their_server_hangs)
{
    enum { BATCH_COUNT = 50, VERB_COUNT = 5 };
    gpupool_cache_piece piece = {calloc(1, 32 * MIB), 32 * MIB};
    gpupool_cache_item items[BATCH_COUNT];
    gpupool_transfer *transfers[BATCH_COUNT];
    gpupool_client *newcomer;
    OK(gpupool_connect(NULL, NULL, &client));
    OK(gpupool_connect(NULL, NULL, &newcomer));
    OK(gpupool_cache_put(client, "model", &ITEM("a", &piece, 1), 1));
    ask("pause_server");
    for (int i = 0; i < BATCH_COUNT; i++) {
        items[i] = ITEM("a", &piece, 1);
        OK(gpupool_cache_start(i % 7 == 6 ? newcomer : client, GPUPOOL_CACHE_PUT + i % VERB_COUNT,
                               "model", &items[i], 1, &transfers[i]));
    }
    CHECK(!gpupool_transfer_wait(transfers[0], 100));
    gpupool_transfer_cancel(transfers[0]);
    CHECK(gpupool_transfer_wait(transfers[0], 60000) && !gpupool_transfer_wait(transfers[1], 0));

    gpupool_disconnect(newcomer);
    gpupool_disconnect(client);
    client = NULL;
    free(piece.data);
    for (int i = 0; i < BATCH_COUNT; i++) {
        CHECK(gpupool_transfer_wait(transfers[i], 0) && !items[i].ok && !items[i].value);
        FAILS(gpupool_transfer_finish(transfers[i]), CANCELLED, "cancelled");
    }
    ask("resume_server");
}
