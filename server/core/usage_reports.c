#include "server/core/usage_reports.h"

#include "common/units.h"
#include "server/core/internal.h"
#include "server/core/records.h"

/* Other processes' use of the device, with the daemon's own context. */
static uint64_t foreign_bytes(const struct ledger *ledger)
{
    return subtract_floor(ledger->config.device_bytes, ledger->free_and_reserved_bytes);
}

static void count_report(struct ledger *ledger, const struct reservation *reservation,
                         enum ledger_change change)
{
    struct activity *activity = &ledger->activity;
    count_change(&ledger->measured_own_bytes, change, reservation->report.own_bytes);
    count_change(&ledger->credited_bytes, change, reservation->credited_bytes);
    count_change(&activity->measured_reserve_bytes, change, reservation->size_bytes);
    count_change(&activity->measured_used_bytes, change, reservation->report.used_bytes);
    count_change(&activity->overrun_bytes, change, reservation_overrun_bytes(reservation));
}

void usage_report_drop(struct ledger *ledger, struct reservation *reservation)
{
    if (!reservation->report.lapses_at)
        return;
    count_report(ledger, reservation, LEDGER_REMOVE);
    TAILQ_REMOVE(&ledger->measured, reservation, in_measured);
    reservation->report = (struct usage_report){0};
    reservation->credited_bytes = 0;
    reservation->guess_limit_bytes = UINT64_MAX;
    reservation_review(ledger, reservation);
}

/* Only a reservation's first, since a job at its edge would have one every other second. */
static void record_overrun(struct ledger *ledger, struct reservation *reservation)
{
    uint64_t used_bytes = reservation->report.used_bytes;
    gpupool_error *why = error_new(
        STATUS_LIMIT_EXCEEDED, "it uses %s, which is %s more than the %s it reserved",
        format_size(used_bytes).text, format_size(reservation_overrun_bytes(reservation)).text,
        format_size(reservation->size_bytes).text);
    reservation->has_overrun = true;
    ledger->activity.num_overruns++;
    if (ledger->config.on_overrun)
        ledger->config.on_overrun(&ledger->config, reservation->lease, why);
    error_free(event_record(ledger, EVENT_OVERRUN, holder_of(reservation->lease, used_bytes),
                            HEAP_DEVICE, why));
}

static void take_report(struct ledger *ledger, struct reservation *reservation,
                        uint64_t measured_bytes)
{
    INVARIANT(reservation->lease && reservation->is_external);
    usage_report_drop(ledger, reservation);
    /* Some drivers may count what a process maps of the daemon's memory as that process's own. */
    uint64_t uncertain_bytes = min_u64(measured_bytes, reservation->peak_mapped_bytes);
    uint64_t own_bytes = measured_bytes - uncertain_bytes;
    reservation->peak_mapped_bytes = reservation->mapped_bytes;
    reservation->report = (struct usage_report){.own_bytes = own_bytes,
                                                .used_bytes = own_bytes + reservation->active_bytes,
                                                .lapses_at = ledger->now + USAGE_REPORT_LIFETIME};
    reservation->guess_limit_bytes = uncertain_bytes;
    reservation->credited_bytes =
        min_u64(min_u64(own_bytes, reservation->size_bytes),
                subtract_floor(foreign_bytes(ledger), ledger->credited_bytes));
    reservation->was_measured = true;
    TAILQ_INSERT_TAIL(&ledger->measured, reservation, in_measured);
    count_report(ledger, reservation, LEDGER_ADD);
    reservation_review(ledger, reservation);
    if (reservation_overrun_bytes(reservation) && !reservation->has_overrun)
        record_overrun(ledger, reservation);
}

gpupool_error *usage_report_submit(struct ledger *ledger, struct lease *lease,
                                   uint64_t measured_bytes, uint64_t sequence)
{
    struct reservation *reservation = lease->reservation;
    if (!lease_reserve_bytes(lease) || !reservation->is_external)
        return error_new(STATUS_WRONG_STATE,
                         "lease %" PRIu64 " has no external reservation of its own", lease->id);
    if (measured_bytes > MAX_REPORTED_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "a use of %" PRIu64 " bytes is too large for any device; did it overflow?",
                         measured_bytes);
    if (sequence && sequence <= reservation->report_sequence)
        return NULL;
    reservation->report_sequence = max_u64(reservation->report_sequence, sequence);
    take_report(ledger, reservation, measured_bytes);
    record_reservation(ledger, reservation);
    return NULL;
}

void usage_reports_lapse(struct ledger *ledger)
{
    while (!TAILQ_EMPTY(&ledger->measured)) {
        struct reservation *oldest = TAILQ_FIRST(&ledger->measured);
        if (oldest->report.lapses_at > ledger->now)
            return;
        usage_report_drop(ledger, oldest);
    }
}

void usage_reports_discount(struct ledger *ledger, uint64_t freed_bytes)
{
    for (struct reservation *own = TAILQ_FIRST(&ledger->measured);
         own && freed_bytes && ledger->credited_bytes; own = TAILQ_NEXT(own, in_measured)) {
        uint64_t discount = min_u64(own->credited_bytes, freed_bytes);
        own->credited_bytes -= discount;
        SUBTRACT(ledger->credited_bytes, discount);
        reservation_review(ledger, own);
    }
}

static void count_mapped(struct ledger *ledger, uint64_t lease_id, uint64_t bytes,
                         enum ledger_change change)
{
    const struct lease *lease = lease_find(ledger, ALL_TENANTS, lease_id);
    if (!lease || !lease_reserve_bytes(lease))
        return;
    struct reservation *own = lease->reservation;
    /* A job's lease id is a client's word, so it may have named no lease when the mapping began. */
    if (change == LEDGER_ADD)
        own->mapped_bytes += bytes;
    else
        own->mapped_bytes = subtract_floor(own->mapped_bytes, bytes);
    own->peak_mapped_bytes = max_u64(own->peak_mapped_bytes, own->mapped_bytes);
}

void usage_reports_note_mapping(struct ledger *ledger, const struct mapping *mapping,
                                enum ledger_change change)
{
    if (mapping->allocation->spec.heap != HEAP_DEVICE)
        return;
    uint64_t head_id = mapping->parent_lease_id ? mapping->parent_lease_id : mapping->lease_id;
    uint64_t bytes = mapping->allocation->block.size;
    count_mapped(ledger, head_id, bytes, change);
    if (mapping->job_lease_id != head_id)
        count_mapped(ledger, mapping->job_lease_id, bytes, change);
}

size_t usage_reports_biggest(const struct ledger *ledger, struct scope scope,
                             struct holder_summary *out, size_t most)
{
    size_t count = 0;
    for (const struct reservation *own = TAILQ_FIRST(&ledger->measured); own && most;
         own = TAILQ_NEXT(own, in_measured))
        if (scope_reaches(scope, own->account->tenant, own->guest_id))
            holders_rank(out, &count, most, holder_of(own->lease, own->report.used_bytes));
    return count;
}
