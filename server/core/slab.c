#include <stdlib.h>

#include "server/core/trees.h"

gpupool_error *slab_new(struct books *books, struct tenant *tenant,
                        const struct allocation_spec *spec, struct reservation *reservation,
                        struct slab **out)
{
    if (!tenant_charge(&tenant->slabs, 1, MAX_SLABS))
        return error_new(
            STATUS_LIMIT_EXCEEDED,
            "there are %d mappable and wrapped allocations, the limit; use fewer and larger ones",
            MAX_SLABS);
    struct slab *slab = malloc(sizeof *slab);
    struct span *offsets = NULL;
    gpupool_error *error =
        slab ? take_outer_offsets(&books->heaps[spec->heap],
                                  round_up(spec->size_bytes, books->config.granule_bytes), &offsets)
             : error_no_memory();
    if (error) {
        tenant->slabs -= 1;
        free(slab);
        return error;
    }
    *slab = (struct slab){.offsets = offsets,
                          .heap = spec->heap,
                          .is_wrapped = spec->is_wrapped,
                          .tenant = tenant,
                          .reservation = reservation};
    *out = slab;
    return NULL;
}

/* `bytes` wraps around to subtract. */
static void add_reserved(struct books *books, const struct slab *slab, uint64_t bytes)
{
    books->heaps[slab->heap].outer_reserved_bytes += bytes;
    if (slab->reservation) {
        slab->reservation->slab_bytes += bytes;
        reservation_review(books, slab->reservation);
    }
}

void slab_count(struct books *books, struct slab *slab)
{
    struct heap *heap = &books->heaps[slab->heap];
    if (slab->is_wrapped)
        return;
    slab->is_counted = true;
    add_reserved(books, slab, slab->offsets->size);
    heap->extents_created++;
    heap->peak_reserved_bytes = max_u64(heap->peak_reserved_bytes, heap_reserved_bytes(heap));
}

void slab_drop(struct books *books, struct slab *slab)
{
    STAILQ_INSERT_TAIL(&books->dropped, slab, in_dropped);
    books->dropped_count++;
}

void slab_settle(struct books *books)
{
    struct slab *slab = STAILQ_FIRST(&books->dropped);
    STAILQ_REMOVE_HEAD(&books->dropped, in_dropped);
    books->dropped_count--;
    slab_free(books, slab);
}

void slab_free(struct books *books, struct slab *slab)
{
    if (slab->is_counted)
        add_reserved(books, slab, -slab->offsets->size);
    slab->tenant->slabs -= 1;
    ranges_give(&books->heaps[slab->heap].outer_offsets, slab->offsets);
    free(slab);
}
