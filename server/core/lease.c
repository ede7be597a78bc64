#include "server/core/lease.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/cache/yield.h"
#include "server/core/internal.h"
#include "server/core/records.h"

/* A lease with no more allocations than this is reclaimed as it ends. */
enum { RECLAIMED_AT_ONCE = 256 };

static gpupool_error *no_such_lease(const char *context, uint64_t id)
{
    return error_new(STATUS_LEASE_LOST,
                     "%sthere is no lease %" PRIu64 ": it expired, was released or never was",
                     context, id);
}

static bool is_in_scope(const struct lease *lease, struct scope scope)
{
    return scope_reaches(scope, lease->account->tenant, lease_guest_id(lease));
}

uint64_t lease_id_of_guest(const struct ledger *ledger, uint64_t guest_id)
{
    struct token_store *tokens = ledger->config.tokens;
    return tokens->find_lease_id(tokens, guest_id, ledger->config.device_index);
}

static gpupool_error *find_parent(struct ledger *ledger, const struct lease_terms *terms,
                                  struct lease **out)
{
    struct scope scope = terms->scope;
    uint64_t id = terms->parent_id;
    if (scope.guest_id && !id)
        id = lease_id_of_guest(ledger, scope.guest_id);
    *out = lease_find(ledger, tenant_scope(scope.tenant), id);
    if (!*out || !is_in_scope(*out, scope))
        return no_such_lease("the parent: ", id);
    return NULL;
}

/* Sets the lease's parent, its account and the reservation that it inherits. */
static gpupool_error *find_parent_and_account(struct ledger *ledger,
                                              const struct lease_terms *terms, struct lease *lease)
{
    if (!terms->parent_id && !terms->scope.guest_id)
        return account_require(ledger, terms->tenant, &lease->account);
    TRY(find_parent(ledger, terms, &lease->parent));
    if (lease->parent->parent)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "lease %" PRIu64 " is a child, and cannot be a parent too",
                         terms->parent_id);
    if (terms->tenant && terms->tenant != lease->parent->account->tenant)
        return error_new(STATUS_INVALID_ARGUMENT, "the parent is not a lease of tenant \"%s\"",
                         terms->tenant->name);
    lease->account = lease->parent->account;
    lease->reservation = lease->parent->reservation;
    return NULL;
}

static gpupool_error *add_token(struct ledger *ledger, struct lease *lease, const uint8_t *hash)
{
    struct lease_token model = {.guest_id = guest_id_of(hash),
                                .lease_id = lease->id,
                                .device_index = ledger->config.device_index,
                                .tenant = lease->account->tenant};
    memcpy(model.hash, hash, sizeof model.hash);
    return ledger->config.tokens->add(ledger->config.tokens, &model, &lease->token);
}

static void drop_token(struct ledger *ledger, struct lease *lease)
{
    if (lease->token)
        ledger->config.tokens->remove(ledger->config.tokens, lease->token);
    lease->token = NULL;
}

static gpupool_error *reserve(struct ledger *ledger, const struct lease_terms *terms,
                              struct lease *lease)
{
    struct reservation *reservation = NULL;
    if (terms->reserve_bytes == 0)
        return NULL;
    TRY(reservation_new(ledger, lease->account, terms, &reservation));
    reservation_begin(ledger, reservation, lease);
    return NULL;
}

static gpupool_error *admit(struct ledger *ledger, const struct lease_terms *terms,
                            struct lease *lease)
{
    TRY(ledger_require_working(ledger));
    TRY(find_parent_and_account(ledger, terms, lease));
    struct tenant *tenant = lease->account->tenant;
    if (*lease->key && RB_FIND(leases_by_key, &lease->account->keyed_leases, lease))
        return error_new(STATUS_WRONG_STATE, "another lease has the key \"%s\"",
                         text_escaped(lease->key).text);
    if (!tenant_charge(&tenant->leases, 1, MAX_LEASES))
        return event_record(ledger, EVENT_REFUSED, holder_of(lease, 0), HEAP_DEVICE,
                            error_new(STATUS_LIMIT_EXCEEDED,
                                      "there are %d leases, the limit; release one first",
                                      MAX_LEASES));
    gpupool_error *error = terms->token_hash ? add_token(ledger, lease, terms->token_hash) : NULL;
    if (!error)
        error = reserve(ledger, terms, lease);
    if (error) {
        drop_token(ledger, lease);
        SUBTRACT(tenant->leases, 1);
    }
    return error;
}

static uint64_t unused_id(struct ledger *ledger)
{
    uint64_t id;
    do
        id = ledger_random_id(ledger);
    while (lease_find(ledger, ALL_TENANTS, id));
    return id;
}

gpupool_error *lease_acquire(struct ledger *ledger, const struct lease_terms *terms,
                             struct lease **out)
{
    const char *key = terms->key ? terms->key : "";
    size_t key_bytes = strlen(key) + 1;
    struct lease *lease = malloc(sizeof *lease + key_bytes);
    if (!lease)
        return error_no_memory();
    *lease = (struct lease){.id = terms->id ? terms->id : unused_id(ledger),
                            .key = memcpy(lease + 1, key, key_bytes),
                            .ttl = terms->ttl,
                            .deadline = ledger->now + terms->ttl,
                            .created_at = ledger->wall_now,
                            .labels = terms->labels,
                            .limit_bytes = terms->limit_bytes};
    gpupool_error *error = admit(ledger, terms, lease);
    if (error) {
        free(lease);
        return error;
    }

    labels_retain(lease->labels);
    for (size_t i = 0; i < HEAP_COUNT; i++)
        lease->heap_usages[i].lease = lease;
    ledger->activity.leases_granted++;
    ledger->activity.live_leases++;
    lease->account->live_leases++;
    RB_INSERT(leases_by_id, &ledger->leases, lease);
    if (*key)
        RB_INSERT(leases_by_key, &lease->account->keyed_leases, lease);
    RB_INSERT(leases_by_deadline, &ledger->deadlines, lease);
    RB_INSERT(leases_in_account, &lease->account->leases, lease);
    if (lease->parent)
        LIST_INSERT_HEAD(&lease->parent->children, lease, in_parent);
    lease->serial = ++ledger->serial_count;
    record_lease(ledger, lease);
    cache_yield_to_account(ledger, lease->account);
    *out = lease;
    return NULL;
}

/* NULL if there is none. */
static const char *first_difference(const struct lease *lease, const struct lease_terms *terms)
{
    if (lease_reserve_bytes(lease) != terms->reserve_bytes)
        return "reserve_bytes";
    if (lease->reservation && lease->reservation->is_external != terms->is_external)
        return "kind of reservation";
    if (lease->limit_bytes != terms->limit_bytes)
        return "limit_bytes";
    if (!lease->token != !terms->token_hash ||
        (lease->token && memcmp(lease->token->hash, terms->token_hash, TOKEN_HASH_BYTES) != 0))
        return "token";
    return NULL;
}

gpupool_error *lease_find_by_key(struct ledger *ledger, const struct lease_terms *terms,
                                 struct lease **out)
{
    *out = NULL;
    struct tenant_account *account = account_find(ledger, terms->tenant);
    if (!account || !terms->key || !*terms->key)
        return NULL;
    struct lease *lease =
        RB_FIND(leases_by_key, &account->keyed_leases, &(struct lease){.key = terms->key});
    const char *difference = lease ? first_difference(lease, terms) : NULL;
    if (difference)
        return error_new(STATUS_WRONG_STATE,
                         "lease %" PRIu64 " has the key \"%s\", but another %s; it reserves %s",
                         lease->id, text_escaped(terms->key).text, difference,
                         format_size(lease_reserve_bytes(lease)).text);
    *out = lease;
    return NULL;
}

struct lease *lease_find(struct ledger *ledger, struct scope scope, uint64_t id)
{
    struct lease key;
    key.id = id;
    struct lease *lease = RB_FIND(leases_by_id, &ledger->leases, &key);
    if (!lease || !is_in_scope(lease, scope) || (scope.guest_id && lease->token))
        return NULL;
    return lease;
}

struct lease *lease_after(struct ledger *ledger, struct scope scope, uint64_t id)
{
    struct lease key = {.id = add_ceiling(id, 1)};
    if (!scope.tenant)
        return RB_NFIND(leases_by_id, &ledger->leases, &key);
    struct tenant_account *account = account_find(ledger, scope.tenant);
    if (!account)
        return NULL;
    struct lease *lease = RB_NFIND(leases_in_account, &account->leases, &key);
    while (lease && !is_in_scope(lease, scope))
        lease = RB_NEXT(leases_in_account, NULL, lease);
    return lease;
}

gpupool_error *lease_require(struct ledger *ledger, struct scope scope, uint64_t id,
                             struct lease **out)
{
    TRY(ledger_require_working(ledger));
    struct lease *lease = lease_find(ledger, scope, id);
    if (!lease)
        return no_such_lease("", id);
    *out = lease;
    return NULL;
}

struct usage lease_usage(const struct lease *lease)
{
    struct usage total = {0};
    for (size_t i = 0; i < HEAP_COUNT; i++)
        usage_change(&total, LEDGER_ADD, lease->heap_usages[i].usage);
    return total;
}

void lease_count_in(struct lease *lease, const struct allocation *allocation,
                    enum ledger_change change)
{
    struct lease_heap_usage *own = &lease->heap_usages[allocation->spec.heap];
    if (lease->ended) {
        /* discharge_plain has taken it off every other figure already. */
        INVARIANT(change == LEDGER_REMOVE);
        usage_change(&own->usage, change, usage_of(allocation));
        return;
    }
    struct heap_usages *ranking = &lease->account->rankings[allocation->spec.heap];
    if (own->usage.active_bytes)
        RB_REMOVE(heap_usages, ranking, own);
    usage_change(&own->usage, change, usage_of(allocation));
    if (own->usage.active_bytes)
        RB_INSERT(heap_usages, ranking, own);

    uint64_t bytes = usage_of(allocation).active_bytes;
    if (allocation->reservation && !allocation->shared_owners)
        count_change(&lease->drawing_bytes, change, bytes);
    if (lease->parent)
        count_change(&lease->held_bytes, change, bytes);
    if (!allocation->shared_owners || !family_has_hold(head_of(lease), allocation->id))
        count_change(&head_of(lease)->held_bytes, change, bytes);
}

void lease_renew(struct ledger *ledger, struct lease *lease)
{
    INVARIANT(!lease->ended);
    RB_REMOVE(leases_by_deadline, &ledger->deadlines, lease);
    lease->deadline = ledger->now + lease->ttl;
    RB_INSERT(leases_by_deadline, &ledger->deadlines, lease);
}

static void retire_some(struct ledger *ledger, struct lease *lease, uint64_t count)
{
    INVARIANT(lease->ended);
    for (uint64_t i = 0; i < count; i++)
        allocation_retire(ledger, lease->account,
                          RB_MIN(allocations_in_lease, &lease->allocations));
    SUBTRACT(ledger->unreclaimed_count, count);
}

static void retire_rest(struct ledger *ledger, struct lease *lease)
{
    retire_some(ledger, lease, lease_usage(lease).count);
    labels_drop(lease->labels);
    free(lease);
}

/* Counts all of its plain allocations as freed, without a look at any. */
static void discharge_plain(struct ledger *ledger, struct lease *lease)
{
    INVARIANT(RB_EMPTY(&lease->holds));
    struct usage total = lease_usage(lease);
    for (size_t i = 0; i < HEAP_COUNT; i++) {
        usage_change(&ledger->heaps[i].usage, LEDGER_REMOVE, lease->heap_usages[i].usage);
        if (lease->heap_usages[i].usage.active_bytes)
            RB_REMOVE(heap_usages, &lease->account->rankings[i], &lease->heap_usages[i]);
    }
    SUBTRACT(ledger->heaps[HEAP_DEVICE].outer_active_bytes, lease->drawing_bytes);
    if (lease->reservation)
        SUBTRACT(lease->reservation->active_bytes, lease->drawing_bytes);
    if (lease->parent)
        SUBTRACT(lease->parent->held_bytes, total.active_bytes);
    SUBTRACT(lease->account->used_bytes, total.active_bytes - lease->drawing_bytes);
    SUBTRACT(lease->account->tenant->allocations, total.count);
    ledger->unreclaimed_count += total.count;
}

void lease_end(struct ledger *ledger, struct lease *lease)
{
    INVARIANT(!lease->ended);
    for (struct lease *child = LIST_FIRST(&lease->children), *next; child; child = next) {
        next = LIST_NEXT(child, in_parent);
        lease_lose(ledger, child, LEASE_LOST,
                   error_new(STATUS_LEASE_LOST, "its parent, lease %" PRIu64 ", ended", lease->id));
    }
    while (!LIST_EMPTY(&lease->drafts))
        name_delete(ledger, LIST_FIRST(&lease->drafts));
    while (!RB_EMPTY(&lease->holds))
        hold_drop(ledger, RB_ROOT(&lease->holds));
    discharge_plain(ledger, lease);
    if (lease->parent)
        LIST_REMOVE(lease, in_parent);
    else if (lease->reservation)
        reservation_end(ledger, lease->reservation);

    RB_REMOVE(leases_by_id, &ledger->leases, lease);
    RB_REMOVE(leases_by_deadline, &ledger->deadlines, lease);
    RB_REMOVE(leases_in_account, &lease->account->leases, lease);
    if (*lease->key)
        RB_REMOVE(leases_by_key, &lease->account->keyed_leases, lease);
    drop_token(ledger, lease);
    journal_erase(ledger->journal, &lease->record);
    lease->ended = true;
    lease->parent = NULL;
    lease->reservation = NULL;
    SUBTRACT(ledger->activity.live_leases, 1);
    SUBTRACT(lease->account->live_leases, 1);
    SUBTRACT(lease->account->tenant->leases, 1);
    if (lease_usage(lease).count <= RECLAIMED_AT_ONCE)
        retire_rest(ledger, lease);
    else
        STAILQ_INSERT_TAIL(&ledger->ended, lease, in_ended);
}

void lease_lose(struct ledger *ledger, struct lease *lease, enum lease_fate fate,
                gpupool_error *why)
{
    if (ledger->config.on_loss)
        ledger->config.on_loss(&ledger->config, lease, fate, why);
    error_free(event_record(ledger, EVENT_LEASE_LOST,
                            holder_of(lease, lease_usage(lease).active_bytes), HEAP_DEVICE, why));
    lease_end(ledger, lease);
}

void lease_reclaim(struct ledger *ledger, uint64_t most)
{
    while (most && !STAILQ_EMPTY(&ledger->ended)) {
        struct lease *lease = STAILQ_FIRST(&ledger->ended);
        uint64_t count = lease_usage(lease).count;
        if (count > most) {
            retire_some(ledger, lease, most);
            return;
        }
        STAILQ_REMOVE_HEAD(&ledger->ended, in_ended);
        retire_rest(ledger, lease);
        most -= count;
    }
}
