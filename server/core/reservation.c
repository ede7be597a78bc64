#include <stdlib.h>

#include "common/units.h"
#include "server/core/trees.h"

/* The unused parts of the extents that outlive a tenant's reservations. Were they free of charge, a
 * tiny named block from each of many reservations could take the whole device. */
static uint64_t stranded_bytes(struct books *books, const struct share *share)
{
    uint64_t bytes = 0;
    struct reservation *ended;
    RB_FOREACH (ended, reservations, &books->reservations)
        if (ended->share == share && !ended->lease && ended->active_bytes)
            bytes += reservation_drawn_bytes(ended) - ended->active_bytes;
    return bytes;
}

gpupool_error *reservation_check(struct books *books, const struct lease_terms *terms)
{
    struct holder subject = {0, terms->reserve_bytes, terms->labels, terms->tenant};
    struct share *share = NULL;
    TRY(books_require_working(books));
    TRY(share_require(books, terms->tenant, &share));
    uint64_t stranded = terms->tenant->quota_bytes == NO_QUOTA ? 0 : stranded_bytes(books, share);
    gpupool_error *error =
        share_check_quota(books, share, subject, terms->reserve_bytes + stranded);
    if (error)
        return stranded
                   ? error_wrap(error,
                                "with the %s that blocks of ended reservations keep from all use",
                                format_size(stranded).text)
                   : error;
    if (terms->reserve_bytes <= books_whole_bytes(books, HEAP_DEVICE))
        return NULL;

    struct counters counters;
    char holders[DESCRIBED_HOLDERS_BYTES];
    books->heaps[HEAP_DEVICE].num_oom++;
    books_read_counters(books, &counters);
    books_describe_holders(books, terms->tenant, HEAP_DEVICE, holders, sizeof holders);
    return event_record(books, EVENT_REFUSED, subject, HEAP_DEVICE,
                        error_new(STATUS_OUT_OF_MEMORY,
                                  "cannot reserve %s on device %u: %s of %s can be reserved, with "
                                  "%s allocated and %s promised%s",
                                  format_size(terms->reserve_bytes).text,
                                  books->config.device_index,
                                  format_size(counters.reservable_bytes).text,
                                  format_size(counters.device_total_bytes).text,
                                  format_size(counters.active_bytes).text,
                                  format_size(counters.promised_bytes).text, holders));
}

gpupool_error *reservation_open(struct books *books, struct lease *lease,
                                const struct lease_terms *terms)
{
    uint64_t granule_bytes = books->config.granule_bytes;
    struct reservation *reservation = calloc(1, sizeof *reservation);
    if (!reservation)
        return error_no_memory();
    gpupool_error *error = pool_init(&reservation->pool, terms->reserve_bytes, granule_bytes);
    if (!error)
        error = take_outer_offsets(&books->heaps[HEAP_DEVICE],
                                   pool_address_bytes(terms->reserve_bytes, granule_bytes),
                                   &reservation->offsets);
    if (error) {
        pool_destroy(&reservation->pool);
        free(reservation);
        return error;
    }

    reservation->lease = lease;
    reservation->share = lease->share;
    reservation->size_bytes = terms->reserve_bytes;
    reservation->is_external = terms->is_external;
    reservation->pool.heap = HEAP_DEVICE;
    reservation->pool.base = terms->pool_base;
    RB_INSERT(reservations, &books->reservations, reservation);
    if (terms->is_external && books->external_count++ == 0)
        books->external_baseline_bytes = books->free_and_reserved_bytes;
    lease->reservation = reservation;
    lease->share->used_bytes += reservation->size_bytes;
    reservation_review(books, reservation);
    return NULL;
}

void reservation_end(struct books *books, struct reservation *reservation)
{
    /* Blocks that outlive it count for themselves from now on. */
    reservation->lease->share->used_bytes -= reservation->size_bytes - reservation->active_bytes;
    reservation->lease = NULL;
    books->external_count -= reservation->is_external;
    reservation_review(books, reservation);
}

void reservation_review(struct books *books, struct reservation *reservation)
{
    uint64_t undrawn =
        reservation->lease ? reservation->size_bytes - reservation_drawn_bytes(reservation) : 0;
    books->undrawn_bytes += undrawn - reservation->undrawn_bytes;
    if (reservation->is_external)
        books->undrawn_external_bytes += undrawn - reservation->undrawn_bytes;
    reservation->undrawn_bytes = undrawn;

    if (!reservation->lease && !reservation->is_closing) {
        reservation->is_closing = true;
        LIST_INSERT_HEAD(&books->closing, reservation, in_closing);
    }
}

bool reservation_close(struct reservation *reservation)
{
    LIST_REMOVE(reservation, in_closing);
    reservation->is_closing = false;
    return reservation_drawn_bytes(reservation) == 0;
}

void reservation_free(struct books *books, struct reservation *reservation)
{
    if (reservation->is_closing)
        reservation_close(reservation);
    RB_REMOVE(reservations, &books->reservations, reservation);
    ranges_give(&books->heaps[HEAP_DEVICE].outer_offsets, reservation->offsets);
    pool_destroy(&reservation->pool);
    free(reservation);
}

struct reservation *reservation_from(struct books *books, uint64_t offset)
{
    struct reservation key = {.offsets = &(struct span){.start = offset}};
    struct reservation *before = reservations_floor(&books->reservations, &key);
    return before && offset < span_end(before->offsets)
               ? before
               : RB_NFIND(reservations, &books->reservations, &key);
}
