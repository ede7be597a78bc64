#include "server/core/dedicated.h"

#include <stdlib.h>

#include "server/core/internal.h"

gpupool_error *dedicated_new(struct ledger *ledger, struct tenant *tenant,
                             const struct allocation_spec *spec, struct reservation *reservation,
                             struct dedicated **out)
{
    if (!tenant_charge(&tenant->dedicated_count, 1, MAX_DEDICATED))
        return error_new(
            STATUS_LIMIT_EXCEEDED,
            "there are %d mappable and wrapped allocations, the limit; use fewer and larger ones",
            MAX_DEDICATED);
    struct dedicated *dedicated = malloc(sizeof *dedicated);
    struct span *offsets = NULL;
    uint64_t size = round_up(spec->size_bytes, ledger->config.granule_bytes);
    gpupool_error *error;
    if (dedicated)
        error = take_outer_offsets(&ledger->heaps[spec->heap], size, &offsets);
    else
        error = error_no_memory();
    if (error) {
        SUBTRACT(tenant->dedicated_count, 1);
        free(dedicated);
        return error;
    }
    *dedicated = (struct dedicated){.offsets = offsets,
                                    .heap = spec->heap,
                                    .is_wrapped = spec->is_wrapped,
                                    .tenant = tenant,
                                    .reservation = reservation};
    *out = dedicated;
    return NULL;
}

static void count_reserved(struct ledger *ledger, const struct dedicated *dedicated,
                           enum ledger_change change)
{
    uint64_t bytes = dedicated->offsets->size;
    count_change(&ledger->heaps[dedicated->heap].outer_reserved_bytes, change, bytes);
    if (dedicated->reservation) {
        count_change(&dedicated->reservation->dedicated_bytes, change, bytes);
        reservation_review(ledger, dedicated->reservation);
    }
}

void dedicated_admit(struct ledger *ledger, struct dedicated *dedicated)
{
    INVARIANT(!dedicated->is_counted);
    struct heap *heap = &ledger->heaps[dedicated->heap];
    if (dedicated->is_wrapped)
        return;
    dedicated->is_counted = true;
    count_reserved(ledger, dedicated, LEDGER_ADD);
    heap->extents_created++;
    heap->peak_reserved_bytes = max_u64(heap->peak_reserved_bytes, heap_reserved_bytes(heap));
}

void dedicated_drop(struct ledger *ledger, struct dedicated *dedicated)
{
    INVARIANT(dedicated->is_counted || dedicated->is_wrapped);
    STAILQ_INSERT_TAIL(&ledger->dropped, dedicated, in_dropped);
    ledger->dropped_count++;
}

void dedicated_finish_release(struct ledger *ledger)
{
    struct dedicated *dedicated = STAILQ_FIRST(&ledger->dropped);
    STAILQ_REMOVE_HEAD(&ledger->dropped, in_dropped);
    SUBTRACT(ledger->dropped_count, 1);
    dedicated_free(ledger, dedicated);
}

void dedicated_free(struct ledger *ledger, struct dedicated *dedicated)
{
    if (dedicated->is_counted)
        count_reserved(ledger, dedicated, LEDGER_REMOVE);
    SUBTRACT(dedicated->tenant->dedicated_count, 1);
    span_set_give(&ledger->heaps[dedicated->heap].outer_offsets, dedicated->offsets);
    free(dedicated);
}
