/* The history of refusals and lost leases, and who holds the most. */
#include <stdio.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/trees.h"

/* Three leases' labels must leave room in one error message. */
enum { DESCRIBED_LABEL_BYTES = 160 };

/* Puts a holder into its place in a sorted list, unless that is full of bigger ones. */
static bool rank(struct holder *list, size_t *count, size_t most, struct holder holder)
{
    size_t at = *count;
    for (; at > 0 && list[at - 1].bytes < holder.bytes; at--)
        if (at < most)
            list[at] = list[at - 1];
    if (at == most)
        return false;
    list[at] = holder;
    *count += *count < most;
    return true;
}

size_t books_biggest_holders(struct books *books, const struct tenant *viewer, enum heap_kind heap,
                             struct holder *out, size_t most)
{
    size_t count = 0;
    struct share *share;
    SLIST_FOREACH(share, &books->shares, in_books)
    {
        struct holding *holding =
            viewer_sees(viewer, share->tenant) ? RB_MIN(holdings, &share->rankings[heap]) : NULL;
        while (holding &&
               rank(out, &count, most, holder_of(holding->lease, holding->usage.active_bytes)))
            holding = RB_NEXT(holdings, NULL, holding);
    }
    return count;
}

/* Escaped, since a program may print the message as it is. */
static void describe_labels(const struct labels *labels, char out[DESCRIBED_LABEL_BYTES])
{
    char text[DESCRIBED_LABEL_BYTES];
    labels_describe(labels, text, sizeof text);
    text_copy(out, DESCRIBED_LABEL_BYTES, *text ? text_escaped(text).text : "no labels");
}

void books_describe_holders(struct books *books, const struct tenant *viewer, enum heap_kind heap,
                            char *out, size_t size)
{
    struct holder holders[EVENT_HOLDERS];
    size_t count = books_biggest_holders(books, viewer, heap, holders, EVENT_HOLDERS);
    *out = '\0';
    for (size_t i = 0, used = 0; i < count && used < size; i++) {
        char labels[DESCRIBED_LABEL_BYTES];
        describe_labels(holders[i].labels, labels);
        used += (size_t)snprintf(out + used, size - used, "%slease %" PRIu64 " (%s) holds %s",
                                 i ? ", " : "; ", holders[i].id, labels,
                                 format_size(holders[i].bytes).text);
    }
}

static void event_clear(struct event *event)
{
    error_free(event->error);
    labels_drop(event->subject.labels);
    for (size_t i = 0; i < event->holder_count; i++)
        labels_drop(event->holders[i].labels);
    *event = (struct event){0};
}

gpupool_error *event_record(struct books *books, enum event_kind kind, struct holder subject,
                            enum heap_kind heap, gpupool_error *error)
{
    struct event *event = &books->events[books->event_count++ % MAX_EVENTS];
    event_clear(event);
    *event = (struct event){
        .id = books->event_count * books->config.device_count + books->config.device_index,
        .time = books->wall_now,
        .kind = kind,
        .error = error_copy(error),
        .heap = heap,
        .subject = {subject.id, subject.bytes, labels_share(subject.labels), subject.tenant},
    };
    event->holder_count = books_biggest_holders(books, ANYONE, heap, event->holders, EVENT_HOLDERS);
    for (size_t i = 0; i < event->holder_count; i++)
        labels_share(event->holders[i].labels);
    return error;
}

const struct event *event_after(const struct books *books, const struct tenant *viewer, uint64_t id)
{
    uint64_t next =
        max_u64(id / books->config.device_count, subtract_floor(books->event_count, MAX_EVENTS));
    while (next < books->event_count &&
           !viewer_sees(viewer, books->events[next % MAX_EVENTS].subject.tenant))
        next++;
    return next < books->event_count ? &books->events[next % MAX_EVENTS] : NULL;
}

void events_clear(struct books *books)
{
    for (size_t i = 0; i < MAX_EVENTS; i++)
        event_clear(&books->events[i]);
}
