#include "server/core/reservation.h"

#include <stdlib.h>

#include "common/units.h"
#include "server/core/internal.h"
#include "server/core/records.h"

uint64_t reservation_stranded_bytes(struct ledger *ledger, const struct tenant_account *account)
{
    uint64_t bytes = 0;
    struct reservation *ended;
    RB_FOREACH (ended, reservations, &ledger->reservations)
        if (ended->account == account && !ended->lease && ended->active_bytes)
            bytes += reservation_drawn_bytes(ended) - ended->active_bytes;
    return bytes;
}

gpupool_error *reservation_find_lacks(struct ledger *ledger, const struct lease_terms *terms,
                                      unsigned *out)
{
    struct tenant_account *account = NULL;
    TRY(ledger_require_working(ledger));
    TRY(account_require(ledger, terms->tenant, &account));
    uint64_t stranded = 0;
    if (terms->tenant->quota_bytes != NO_QUOTA)
        stranded = reservation_stranded_bytes(ledger, account);
    if (!account_has_quota(account, terms->reserve_bytes + stranded))
        *out = LACK_OF_QUOTA;
    else if (terms->reserve_bytes > ledger_whole_bytes(ledger, HEAP_DEVICE))
        *out = lack_of_memory(HEAP_DEVICE);
    else
        *out = 0;
    return NULL;
}

static gpupool_error *refuse_at_quota(struct ledger *ledger, const struct lease_terms *terms)
{
    struct tenant_account *account = account_find(ledger, terms->tenant);
    uint64_t stranded = reservation_stranded_bytes(ledger, account);
    gpupool_error *error = account_refuse(ledger, account, reservation_subject(terms),
                                          terms->reserve_bytes + stranded);
    if (!stranded)
        return error;
    return error_wrap(error, "with the %s that blocks of ended reservations keep from all use",
                      format_size(stranded).text);
}

gpupool_error *reservation_refuse(struct ledger *ledger, const struct lease_terms *terms,
                                  unsigned lacks)
{
    if (lacks == LACK_OF_QUOTA)
        return refuse_at_quota(ledger, terms);
    struct counters counters;
    char holders[DESCRIBED_HOLDERS_BYTES];
    ledger->heaps[HEAP_DEVICE].num_oom++;
    ledger_read_counters(ledger, &counters);
    ledger_describe_holders(ledger, tenant_scope(terms->tenant), HEAP_DEVICE, holders,
                            sizeof holders);
    return event_record_shortage(
        ledger, terms->scope, reservation_subject(terms), HEAP_DEVICE,
        error_new(STATUS_OUT_OF_MEMORY,
                  "cannot reserve %s on device %u: %s of %s can be reserved, with "
                  "%s allocated and %s promised%s",
                  format_size(terms->reserve_bytes).text, ledger->config.device_index,
                  format_size(counters.reservable_bytes).text,
                  format_size(counters.heaps[HEAP_DEVICE].total_bytes).text,
                  format_size(counters.active_bytes).text,
                  format_size(counters.promised_bytes).text, holders));
}

gpupool_error *reservation_new(struct ledger *ledger, const struct tenant_account *account,
                               const struct lease_terms *terms, struct reservation **out)
{
    INVARIANT(terms->reserve_bytes % ledger->config.granule_bytes == 0);
    uint64_t granule_bytes = ledger->config.granule_bytes;
    struct reservation *reservation = calloc(1, sizeof *reservation);
    if (!reservation)
        return error_no_memory();
    gpupool_error *error = pool_init(&reservation->pool, terms->reserve_bytes, granule_bytes);
    if (!error)
        error = take_outer_offsets(&ledger->heaps[HEAP_DEVICE],
                                   pool_address_bytes(terms->reserve_bytes, granule_bytes),
                                   &reservation->offsets);
    if (error) {
        pool_destroy(&reservation->pool);
        free(reservation);
        return error;
    }

    reservation->account = account;
    reservation->serial = ++ledger->serial_count;
    reservation->size_bytes = terms->reserve_bytes;
    reservation->is_external = terms->is_external;

    reservation->pool.heap = HEAP_DEVICE;
    reservation->pool.base = terms->pool_base;
    reservation->pool.key = terms->pool_key;
    RB_INSERT(reservations, &ledger->reservations, reservation);
    record_reservation(ledger, reservation);
    *out = reservation;
    return NULL;
}

void reservation_begin(struct ledger *ledger, struct reservation *reservation, struct lease *lease)
{
    INVARIANT(!lease->parent && !reservation->lease && !reservation->is_closing);
    reservation->lease = lease;
    reservation->guest_id = lease->token ? lease->token->guest_id : 0;
    if (reservation->is_external) {
        reservation->guess_limit_bytes = UINT64_MAX;
        ledger_forget_excess_growth(ledger);
    }
    lease->reservation = reservation;
    lease->account->used_bytes += reservation->size_bytes;
    reservation_review(ledger, reservation);
}

void reservation_end(struct ledger *ledger, struct reservation *reservation)
{
    INVARIANT(reservation->lease && reservation->active_bytes <= reservation->size_bytes);
    usage_report_drop(ledger, reservation);
    /* Blocks that outlive it count for themselves from now on. */
    SUBTRACT(reservation->lease->account->used_bytes,
             reservation->size_bytes - reservation->active_bytes);
    reservation->lease = NULL;
    if (reservation->active_bytes > 0)
        ledger->is_gain_stale = true;
    reservation_review(ledger, reservation);
}

/* Replaces what one reservation adds to a total. */
static void replace_in_total(uint64_t *total, uint64_t *counted, uint64_t now_bytes)
{
    SUBTRACT(*total, *counted);
    *total += now_bytes;
    *counted = now_bytes;
}

void reservation_review(struct ledger *ledger, struct reservation *reservation)
{
    uint64_t undrawn = reservation_undrawn_bytes(reservation);
    uint64_t guessable = min_u64(undrawn, reservation->guess_limit_bytes);
    replace_in_total(&ledger->undrawn_bytes, &reservation->undrawn_bytes, undrawn);
    replace_in_total(&ledger->guessable_bytes, &reservation->guessable_bytes, guessable);
    replace_in_total(&ledger->unbacked_bytes, &reservation->unbacked_bytes,
                     reservation_unbacked_bytes(reservation));

    if (!reservation->lease && !reservation->is_closing) {
        reservation->is_closing = true;
        LIST_INSERT_HEAD(&ledger->closing, reservation, in_closing);
    }
}

bool reservation_close(struct reservation *reservation)
{
    INVARIANT(reservation->is_closing);
    LIST_REMOVE(reservation, in_closing);
    reservation->is_closing = false;
    return reservation_drawn_bytes(reservation) == 0;
}

void reservation_free(struct ledger *ledger, struct reservation *reservation)
{
    INVARIANT(!reservation->lease);
    if (reservation->is_closing)
        reservation_close(reservation);
    RB_REMOVE(reservations, &ledger->reservations, reservation);
    span_set_give(&ledger->heaps[HEAP_DEVICE].outer_offsets, reservation->offsets);
    journal_erase(ledger->journal, &reservation->record);
    pool_destroy(&reservation->pool);
    free(reservation);
}

struct reservation *reservation_from(struct ledger *ledger, uint64_t offset)
{
    struct reservation key = {.offsets = &(struct span){.start = offset}};
    struct reservation *before = reservations_floor(&ledger->reservations, &key);
    if (before && offset < span_end(before->offsets))
        return before;
    return RB_NFIND(reservations, &ledger->reservations, &key);
}
