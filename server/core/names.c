#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/trees.h"

/* The reply that opens a name has all of it, and must fit a stock client's 4 MiB. */
#define MAX_DESCRIPTION_BYTES (7 * MIB / 2)
enum { DESCRIPTION_BYTES_EACH = 128 };

struct name *name_find(struct share *share, const char *text)
{
    return share ? RB_FIND(names_by_text, &share->names_by_text, &(struct name){.text = text})
                 : NULL;
}

struct name *name_after(struct books *books, const struct tenant *viewer, uint64_t id)
{
    struct name key = {.id = add_ceiling(id, 1)}, *first = NULL;
    struct share *share;
    SLIST_FOREACH(share, &books->shares, in_books)
    {
        struct name *next =
            viewer_sees(viewer, share->tenant) ? RB_NFIND(names_by_id, &share->names, &key) : NULL;
        if (next && (!first || next->id < first->id))
            first = next;
    }
    return first;
}

void name_review(struct books *books, struct name *name, bool was_used)
{
    if (name->is_lingering)
        RB_REMOVE(names_by_deadline, &books->lingering, name);
    if (was_used)
        name->deadline = books->now + name->linger;
    if ((name->is_lingering = !name->is_kept && name->hold_count == 0))
        RB_INSERT(names_by_deadline, &books->lingering, name);
}

static gpupool_error *begin_draft(struct books *books, struct lease *lease, const char *text,
                                  struct name **out)
{
    size_t size = strlen(text) + 1;
    struct name *name = malloc(sizeof *name + size);
    if (!name)
        return error_no_memory();
    if (!tenant_charge(&lease->share->tenant->names, 1, MAX_NAMES)) {
        free(name);
        return event_record(books, EVENT_REFUSED, holder_of(lease, 0), HEAP_DEVICE,
                            error_new(STATUS_LIMIT_EXCEEDED,
                                      "there are %d names, the limit; delete one first",
                                      MAX_NAMES));
    }
    *name = (struct name){.text = memcpy(name + 1, text, size),
                          .share = lease->share,
                          .writer = lease,
                          .writer_id = lease->id,
                          .created_at = books->wall_now,
                          .labels = labels_share(lease->labels)};
    do
        name->id = books_random_id(books);
    while (RB_INSERT(names_by_id, &name->share->names, name));
    RB_INSERT(names_by_text, &name->share->names_by_text, name);
    LIST_INSERT_HEAD(&lease->drafts, name, in_writer);
    books->name_count++;
    *out = name;
    return NULL;
}

gpupool_error *name_open(struct books *books, struct lease *lease, const char *text,
                         bool may_create, struct name **out)
{
    struct name *name = name_find(lease->share, text);
    if (!name && may_create)
        return begin_draft(books, lease, text, out);
    if (!name)
        return error_new(STATUS_NOT_FOUND, "there is no name \"%s\" on device %u",
                         text_escaped(text).text, books->config.device_index);
    if (name->writer && !(may_create && name->writer == lease))
        return error_new(STATUS_NOT_FOUND,
                         "the name \"%s\" is not sealed yet: lease %" PRIu64 " is writing it",
                         text_escaped(text).text, name->writer_id);
    if (!name->writer) {
        TRY(lease_hold(books, lease, name->allocations, name->count));
        /* Nobody can hold one without allocations, so opening it starts its linger afresh. */
        name_review(books, name, true);
    }
    *out = name;
    return NULL;
}

static bool is_repeat(const struct name *name, const struct name_contents *contents)
{
    bool is_same = name->count == contents->count &&
                   name->metadata_bytes == contents->metadata_bytes &&
                   (!name->metadata_bytes ||
                    memcmp(name_metadata(name), contents->metadata, name->metadata_bytes) == 0);
    for (size_t i = 0; is_same && i < name->count; i++)
        is_same = name->allocations[i]->id == contents->allocation_ids[i];
    return is_same;
}

/* Marks an allocation as the name's, so that one that is listed twice is noticed. */
static gpupool_error *claim(struct books *books, struct name *name, uint64_t id,
                            struct allocation **out)
{
    TRY(allocation_resolve(books, &(struct range){.lease_id = name->writer_id, .allocation_id = id},
                           out));
    TRY(sharing_begin(books, *out));
    struct sharing *sharing = (*out)->sharing;
    if (sharing->name == name)
        return error_new(STATUS_INVALID_ARGUMENT, "allocation %" PRIu64 " is listed twice", id);
    if (sharing->name)
        return error_new(STATUS_SEALED, "allocation %" PRIu64 " already belongs to the name \"%s\"",
                         id, text_escaped(sharing->name->text).text);
    if ((*out)->write_pins)
        return error_new(STATUS_WRONG_STATE, "a write to allocation %" PRIu64 " is still under way",
                         id);
    sharing->name = name;
    return NULL;
}

static gpupool_error *claim_all(struct books *books, struct name *name,
                                const struct name_contents *contents, struct allocation **list)
{
    gpupool_error *error = NULL;
    size_t claimed = 0, description_bytes = contents->metadata_bytes;
    while (claimed < contents->count &&
           !(error = claim(books, name, contents->allocation_ids[claimed], &list[claimed]))) {
        const struct allocation_spec *spec = &list[claimed++]->spec;
        description_bytes +=
            DESCRIPTION_BYTES_EACH + strlen(spec->label) + strlen(spec->element_type);
    }
    if (!error && description_bytes > MAX_DESCRIPTION_BYTES)
        error = error_new(
            STATUS_INVALID_ARGUMENT,
            "the metadata and the allocations' labels take %s together, and the limit is %s",
            format_size(description_bytes).text, format_size(MAX_DESCRIPTION_BYTES).text);
    if (!error && !tenant_charge(&name->share->tenant->metadata_bytes, contents->metadata_bytes,
                                 MAX_TENANT_METADATA_BYTES))
        error =
            error_new(STATUS_LIMIT_EXCEEDED, "the metadata of all names would pass the limit of %s",
                      format_size(MAX_TENANT_METADATA_BYTES).text);
    while (error && claimed)
        list[--claimed]->sharing->name = NULL;
    return error;
}

gpupool_error *name_seal(struct books *books, struct lease *lease, const char *text,
                         const struct name_contents *contents)
{
    struct name *name = name_find(lease->share, text);
    if (name && !name->writer)
        return name->writer_id == lease->id && is_repeat(name, contents)
                   ? NULL
                   : error_new(STATUS_SEALED, "the name \"%s\" is sealed already",
                               text_escaped(text).text);
    if (!name || name->writer != lease)
        return error_new(STATUS_WRONG_STATE,
                         "lease %" PRIu64 " is not the writer of \"%s\": it did not open the name "
                         "to create it, or the name was deleted since",
                         lease->id, text_escaped(text).text);

    struct allocation **list =
        malloc(contents->count * sizeof(void *) + contents->metadata_bytes + 1);
    gpupool_error *error = list ? claim_all(books, name, contents, list) : error_no_memory();
    if (error) {
        free(list);
        return error;
    }
    LIST_REMOVE(name, in_writer);
    name->writer = NULL;
    name->allocations = list;
    name->count = contents->count;
    name->linger = contents->linger;
    name->is_kept = contents->is_kept;
    if ((name->metadata_bytes = contents->metadata_bytes))
        memcpy(name_metadata(name), contents->metadata, name->metadata_bytes);
    for (size_t i = 0; i < name->count; i++) {
        list[i]->sharing->is_sealed = true;
        name->hold_count += list[i]->sharing->hold_count;
    }
    name_review(books, name, true);
    return NULL;
}

void name_delete(struct books *books, struct name *name)
{
    if (name->writer)
        LIST_REMOVE(name, in_writer);
    if (name->is_lingering)
        RB_REMOVE(names_by_deadline, &books->lingering, name);
    RB_REMOVE(names_by_id, &name->share->names, name);
    RB_REMOVE(names_by_text, &name->share->names_by_text, name);
    for (size_t i = 0; i < name->count; i++) {
        name->allocations[i]->sharing->name = NULL;
        sharing_review(books, name->allocations[i]);
    }
    books->name_count--;
    name->share->tenant->names -= 1;
    name->share->tenant->metadata_bytes -= name->metadata_bytes;
    labels_drop(name->labels);
    free(name->allocations);
    free(name);
}
