/* Valkey as a cache, on a plain socket: bench_valkey_cache PORT. A batch is one EXISTS, or a
 * pipeline of SETs or GETs whose values go straight from and to their places. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/base.h"
#include "tests/bench/programs/cache_loops.h"
#include "tests/bench/programs/sockets.h"

enum { COMMAND_BYTES = 128, MOST_PAIRS = 511, STATUS_BYTES = 5 };

static int peer;
static char text[MOST_KEYS * COMMAND_BYTES];

static char *add_key(char *end, const char *key)
{
    return mempcpy(mempcpy(stpcpy(end, "$64\r\n"), key, KEY_BYTES), "\r\n", 2);
}

static void receive_parts(struct iovec *parts, size_t count)
{
    for (size_t got = 0; count; parts++, count--) {
        while (got < parts->iov_len) {
            *parts = (struct iovec){(char *)parts->iov_base + got, parts->iov_len - got};
            got = receive_some(peer, parts, count);
            MUST(got > 0);
        }
        got -= parts->iov_len;
    }
}

static size_t put(const struct batch *batch)
{
    struct iovec parts[2 * MOST_PAIRS + 1];
    char *end = text, size_line[COMMAND_BYTES];
    MUST(batch->count <= MOST_PAIRS && sprintf(size_line, "$%zu\r\n", batch->value_bytes) > 0);
    for (size_t i = 0; i < batch->count; i++) {
        char *start = end;
        end = stpcpy(stpcpy(end, i ? "\r\n" : ""), "*3\r\n$3\r\nSET\r\n");
        end = stpcpy(add_key(end, batch->keys[i]), size_line);
        parts[2 * i] = (struct iovec){start, (size_t)(end - start)};
        parts[2 * i + 1] =
            (struct iovec){batch->values + i * batch->value_bytes, batch->value_bytes};
    }
    parts[2 * batch->count] = (struct iovec){memcpy(end, "\r\n", 2), 2};
    MUST(send_parts(peer, parts, 2 * batch->count + 1));
    MUST(receive_all(peer, text, STATUS_BYTES * batch->count));
    for (size_t i = 0; i < batch->count; i++)
        MUST(memcmp(text + STATUS_BYTES * i, "+OK\r\n", STATUS_BYTES) == 0);
    return batch->count;
}

/* A reply's first bytes tell a hit from a miss, so they come with the value before them. */
static size_t get(const struct batch *batch)
{
    char *end = text, start[STATUS_BYTES], rest[COMMAND_BYTES];
    for (size_t i = 0; i < batch->count; i++)
        end = add_key(stpcpy(end, "*2\r\n$3\r\nGET\r\n"), batch->keys[i]);
    size_t heading_bytes = (size_t)sprintf(rest, "$%zu\r\n", batch->value_bytes), hits = 0;
    MUST(heading_bytes >= STATUS_BYTES && send_all(peer, text, (size_t)(end - text)));
    MUST(receive_all(peer, start, sizeof start));
    for (size_t i = 0; i < batch->count; i++) {
        MUST(start[0] == '$');
        bool is_hit = start[1] != '-';
        struct iovec parts[] = {
            {rest, is_hit ? heading_bytes - STATUS_BYTES : 0},
            {batch->values + i * batch->value_bytes, is_hit ? batch->value_bytes : 0},
            {rest, is_hit ? 2 : 0},
            {start, i + 1 < batch->count ? sizeof start : 0}};
        receive_parts(parts, COUNT_OF(parts));
        hits += is_hit;
    }
    return hits;
}

static size_t find(const struct batch *batch)
{
    char *end = text + sprintf(text, "*%zu\r\n$6\r\nEXISTS\r\n", batch->count + 1);
    for (size_t i = 0; i < batch->count; i++)
        end = add_key(end, batch->keys[i]);
    MUST(send_all(peer, text, (size_t)(end - text)));
    size_t got = receive_some(peer, &(struct iovec){text, COMMAND_BYTES}, 1);
    MUST(got > 0 && text[0] == ':' && text[got - 1] == '\n');
    return strtoul(text + 1, NULL, 10);
}

int main(int count, char **words)
{
    MUST(count == 2);
    peer = connect_to(words[1]);
    cache_serve((struct cache_contender){put, get, find});
}
