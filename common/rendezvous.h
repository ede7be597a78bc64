/* Which device a key of the cache belongs on: weighted rendezvous hashing.
 *
 * Each device gives each key a score that depends on nothing but its own UUID and weight, and the
 * highest score wins. So all who know the same devices agree, in whatever order they list them,
 * and a device that comes or goes moves only its own keys. The winner of a fleet is also the winner
 * of its own server, so a client picks the server, and the server finds the device again.
 *
 * Clients of all releases have to agree, so none of these numbers may ever change. docs/wire.md
 * states them for clients in other languages. */
#pragma once

#include <stddef.h>
#include <stdint.h>

uint64_t cache_namespace_seed(const char *name_space);
uint64_t cache_key_hash(uint64_t namespace_seed, const void *key, size_t size);

struct candidate {
    uint64_t seed, weight;
    size_t index; /* The caller's. */
};

/* The weight must not be 0. */
struct candidate candidate_of(const char *uuid, uint64_t weight, size_t index);

/* Once, before any choice. */
void rendezvous_sort(struct candidate *candidates, size_t count);
/* The winner's index. There must be at least one. */
size_t rendezvous_choose(const struct candidate *candidates, size_t count, uint64_t key_hash);
