#include "common/rendezvous.h"

#include <math.h>
#include <stdlib.h>
#include <string.h>
#define XXH_INLINE_ALL
#include <xxhash.h>

#include "common/base.h"
#include "common/invariant.h"

uint64_t cache_namespace_seed(const char *name_space)
{
    return XXH3_64bits(name_space, strlen(name_space));
}

uint64_t cache_key_hash(uint64_t namespace_seed, const void *key, size_t size)
{
    return XXH3_64bits_withSeed(key, size, namespace_seed);
}

struct candidate candidate_of(const char *uuid, uint64_t weight, size_t index)
{
    INVARIANT(weight > 0);
    return (struct candidate){XXH3_64bits(uuid, strlen(uuid)), weight, index};
}

static int compare_candidates(const void *left, const void *right)
{
    const struct candidate *a = left, *b = right;
    return a->weight != b->weight ? compare_u64(a->weight, b->weight)
                                  : compare_u64(a->seed, b->seed);
}

void rendezvous_sort(struct candidate *candidates, size_t count)
{
    if (count > 1)
        qsort(candidates, count, sizeof *candidates, compare_candidates);
}

static uint64_t draw(const struct candidate *candidate, uint64_t key_hash)
{
    return XXH3_64bits_withSeed(&key_hash, sizeof key_hash, candidate->seed);
}

static double score(const struct candidate *candidate, uint64_t drawn)
{
    double uniform = ((double)(drawn >> 12) + 0.5) / (double)(UINT64_C(1) << 52);
    return (double)candidate->weight / -log(uniform);
}

/* Among equal weights the highest draw wins, so only that one of each weight needs its score. */
size_t rendezvous_choose(const struct candidate *candidates, size_t count, uint64_t key_hash)
{
    INVARIANT(count > 0);
    const struct candidate *winner = candidates, *end = candidates + count;
    bool has_one_weight = candidates->weight == end[-1].weight;
    double best_score = 0;
    for (const struct candidate *next = candidates; next < end;) {
        const struct candidate *best = next++;
        uint64_t best_draw = draw(best, key_hash);
        for (; next < end && next->weight == best->weight; next++) {
            uint64_t drawn = draw(next, key_hash);
            if (drawn > best_draw) {
                best = next;
                best_draw = drawn;
            }
        }
        double own_score = has_one_weight ? 1 : score(best, best_draw);
        if (own_score > best_score) {
            winner = best;
            best_score = own_score;
        }
    }
    return winner->index;
}
