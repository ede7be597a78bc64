#include "server/core/restore/state.h"

#include <stdlib.h>
#include <string.h>

/* Their structs begin with the serial. */
static const enum record_kind kinds_with_serials[] = {RECORD_ACCOUNT, RECORD_RESERVATION,
                                                      RECORD_LEASE,   RECORD_NAME,
                                                      RECORD_RECEIPT, RECORD_NAMESPACE};

static int compare_serials(const void *a, const void *b)
{
    return compare_u64(((const struct reference *)a)->serial,
                       ((const struct reference *)b)->serial);
}

gpupool_error *restore_index_serials(struct restore *restore)
{
    size_t total = 0;
    for (size_t i = 0; i < COUNT_OF(kinds_with_serials); i++)
        total += restore->saved->lists[kinds_with_serials[i]].count;
    restore->references = calloc(total + 1, sizeof *restore->references);
    if (!restore->references)
        return error_no_memory();
    for (size_t i = 0; i < COUNT_OF(kinds_with_serials); i++) {
        const struct saved_list *list = &restore->saved->lists[kinds_with_serials[i]];
        for (size_t j = 0; j < list->count; j++)
            restore->references[restore->reference_count++] =
                (struct reference){.serial = *(const uint64_t *)list->items[j].bytes,
                                   .kind = kinds_with_serials[i],
                                   .record = list->items[j]};
    }
    qsort(restore->references, total, sizeof *restore->references, compare_serials);
    for (size_t i = 0; i < total; i++)
        if (restore->references[i].serial == (i ? restore->references[i - 1].serial : 0))
            return saved_damage("two records have one serial");
    return NULL;
}

struct reference *restore_find(const struct restore *restore, enum record_kind kind,
                               uint64_t serial)
{
    struct reference *found =
        bsearch(&(struct reference){.serial = serial}, restore->references,
                restore->reference_count, sizeof *restore->references, compare_serials);
    return found && found->kind == kind ? found : NULL;
}

gpupool_error *restore_account(struct restore *restore, uint64_t serial, bool is_needed,
                               struct tenant_account **out)
{
    struct reference *reference = restore_find(restore, RECORD_ACCOUNT, serial);
    if (!reference)
        return saved_damage("something has no tenant");
    *out = reference->thing;
    if (*out)
        return NULL;

    const struct stored_account *stored = reference->record.bytes;
    struct record_tail tail = record_tail_of(reference->record, sizeof *stored);
    const char *name = record_take_text(&tail, MAX_TENANT_NAME_BYTES);
    if (!*name)
        return saved_damage("a tenant has no name");
    struct tenant *tenant = NULL;
    TRY(restore->tenants.find_tenant(restore->tenants.state, name, is_needed, &tenant));
    if (!tenant)
        return NULL;
    TRY(account_require(restore->ledger, tenant, out));
    (*out)->num_quota_refusals = stored->num_quota_refusals;
    record_account(restore->ledger, *out);
    reference->thing = *out;
    return NULL;
}

gpupool_error *restore_labels(struct record_tail *tail, struct labels **out)
{
    struct label items[MAX_LABELS];
    size_t count = 0;
    for (; tail->next < tail->end && count < MAX_LABELS; count++) {
        items[count].key = record_take_text(tail, MAX_LABEL_BYTES);
        items[count].value = record_take_text(tail, MAX_LABEL_BYTES);
    }
    if (tail->is_overrun || tail->next < tail->end)
        return saved_damage("a record's texts do not fit it");
    *out = labels_new(items, count);
    if (!*out)
        return error_no_memory();
    return NULL;
}

bool restore_is_own_id(const struct restore *restore, uint64_t id)
{
    return id != 0 && id < MAX_ID && id % ID_SLOTS == restore->ledger->config.id_slot;
}

uint64_t restore_time(const struct restore *restore, uint64_t time)
{
    return add_ceiling(restore->ledger->now, subtract_floor(time, restore->saved->summary.now));
}

static int compare_ranks(const void *a, const void *b)
{
    return compare_u64(((const struct ranked *)a)->rank, ((const struct ranked *)b)->rank);
}

void ranked_sort(struct ranked *items, size_t count)
{
    qsort(items, count, sizeof *items, compare_ranks);
}
