#include "client/src/cache/plan.h"

#include <stdlib.h>

#include "client/src/memory/parts.h"

/* What is left of a request for its keys, beside the namespace and the fields' prefixes. */
#define CALL_BUDGET (MAX_CACHE_REQUEST_BYTES - 2 * (uint64_t)MAX_NAMESPACE_BYTES)
/* A key's tag and length, and its value's size. */
enum { KEY_OVERHEAD_BYTES = 8 };
/* Keys that fill more calls than this for one server take turns on about so many connections. */
enum { MAX_CALLS_AT_ONCE = 16 };

#define NO_MEMBER SIZE_MAX

/* Its share of the budget. Since no key costs less than the least, that limits their number too. */
static uint64_t cost_of(const ProtobufCBinaryData *key)
{
    return max_u64(key->len + KEY_OVERHEAD_BYTES, MAX_CACHE_REQUEST_BYTES / MAX_CACHE_KEYS);
}

static uint64_t divide_up(uint64_t total, uint64_t divisor)
{
    return (total + divisor - 1) / divisor;
}

/* ---- By server ---- */

/* No value fits a buffer of that size, and on the wire a size of 0 would stand for any. */
static bool can_only_miss(const struct request *request, const gpupool_cache_item *item)
{
    if (request->verb != GPUPOOL_CACHE_GET_INTO)
        return false;
    uint64_t size = request_piece_bytes(request, item);
    return size == 0 || size > MAX_VALUE_BYTES;
}

/* Fills in the lists. `ends`, which starts as zeros, gets where each member's items end. `places`
 * is scratch space, for a number for each item. */
static void sort_items(struct plan *plan, const struct ranking *ranking, size_t *places,
                       size_t *ends)
{
    const struct request *request = plan->request;
    uint64_t seed = cache_namespace_seed(request->name_space);
    for (size_t i = 0; i < request->count; i++) {
        const gpupool_cache_item *item = &request->items[i];
        places[i] = can_only_miss(request, item) ? NO_MEMBER : ranking_place(ranking, seed, item);
        if (places[i] != NO_MEMBER)
            ends[places[i]]++;
    }
    /* Each count becomes a start, which then moves up to the end. */
    for (size_t i = 0, start = 0; i < ranking->member_count; i++) {
        size_t count = ends[i];
        ends[i] = start;
        start += count;
    }
    for (size_t i = 0; i < request->count; i++) {
        if (places[i] == NO_MEMBER)
            continue;
        gpupool_cache_item *item = &request->items[i];
        size_t at = ends[places[i]]++;
        plan->items[at] = item;
        plan->keys[at] = (ProtobufCBinaryData){item->key_size, (uint8_t *)item->key};
        plan->sizes[at] = request_piece_bytes(request, item);
    }
}

/* ---- By connection ---- */

/* It only guesses, since finding out may mean waiting for a connection. */
static gpupool_transport likely_transport(const struct server *server)
{
    if (!server->client->may_go_direct)
        return GPUPOOL_TRANSPORT_GRPC;
    return address_is_unix(server->address) ? GPUPOOL_TRANSPORT_SHARED_MEMORY
                                            : GPUPOOL_TRANSPORT_DIRECT;
}

/* Takes items from the start of a strand, until they have `enough_bytes` of values, or the next
 * would go over the budget. */
static struct strand take_items(const struct plan *plan, struct strand *from, uint64_t budget,
                                uint64_t enough_bytes)
{
    struct strand taken = {from->member, from->start, from->start};
    uint64_t cost = 0, size_bytes = 0;
    for (; taken.end < from->end && size_bytes < enough_bytes; taken.end++) {
        cost += cost_of(&plan->keys[taken.end]);
        size_bytes += plan->sizes[taken.end];
        if (cost > budget)
            break;
    }
    from->start = taken.end;
    return taken;
}

/* Divides all the items of one server. */
static gpupool_error *add_strands(struct plan *plan, struct strand all)
{
    uint64_t cost = 0, size_bytes = 0;
    for (size_t i = all.start; i < all.end; i++) {
        cost += cost_of(&plan->keys[i]);
        size_bytes += plan->sizes[i];
    }
    uint64_t budget = CALL_BUDGET * divide_up(cost, CALL_BUDGET * MAX_CALLS_AT_ONCE);
    size_t part_count = parts_count_for(likely_transport(all.member->server), size_bytes);
    uint64_t enough_bytes = part_count > 1 ? divide_up(size_bytes, part_count) : UINT64_MAX;
    while (all.start < all.end) {
        struct strand *strands =
            reallocarray(plan->strands, plan->strand_count + 1, sizeof *strands);
        if (!strands)
            return error_no_memory();
        plan->strands = strands;
        strands[plan->strand_count++] = take_items(plan, &all, budget, enough_bytes);
    }
    return NULL;
}

gpupool_error *plan_make(const struct request *request, const struct ranking *ranking,
                         struct plan *out)
{
    size_t count = request->count;
    *out = (struct plan){.request = request};
    /* One block has all the lists. No sum can overflow, since the items themselves are larger. */
    size_t item_bytes = sizeof *out->keys + sizeof *out->sizes + sizeof(void *) + sizeof(size_t);
    out->keys = calloc(1, count * item_bytes + ranking->member_count * sizeof(size_t));
    if (!out->keys)
        return error_no_memory();
    out->sizes = (void *)&out->keys[count];
    out->items = (void *)&out->sizes[count];
    size_t *places = (void *)&out->items[count], *ends = &places[count];
    sort_items(out, ranking, places, ends);
    for (size_t i = 0; i < ranking->member_count; i++)
        TRY(add_strands(out, (struct strand){ranking->members[i], i ? ends[i - 1] : 0, ends[i]}));
    return NULL;
}

void plan_destroy(struct plan *plan)
{
    free(plan->strands);
    free(plan->keys);
}

struct key_call plan_take_call(const struct plan *plan, struct strand *strand)
{
    const struct request *request = plan->request;
    struct strand taken = take_items(plan, strand, CALL_BUDGET, UINT64_MAX);
    return (struct key_call){.server = taken.member->server,
                             .verb = request->verb,
                             .name_space = request->name_space,
                             .count = taken.end - taken.start,
                             .items = &plan->items[taken.start],
                             .keys = &plan->keys[taken.start],
                             .sizes = &plan->sizes[taken.start],
                             .is_cancelled = request->is_cancelled};
}
