/* The history of refusals and lost leases, and who holds the most. */
#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/trees.h"

/* Three leases' labels must leave room in one error message. */
enum { DESCRIBED_LABEL_BYTES = 160 };

size_t heap_biggest_holders(struct heap *heap, struct holder *out, size_t most)
{
    size_t count = 0;
    for (struct holding *holding = RB_MIN(holdings, &heap->ranking); holding && count < most;
         holding = RB_NEXT(holdings, NULL, holding))
        out[count++] = (struct holder){holding->lease->id, holding->usage.active_bytes,
                                       holding->lease->labels};
    return count;
}

/* Escaped, since a program may print the message as it is. */
static void describe_labels(const struct labels *labels, char out[DESCRIBED_LABEL_BYTES])
{
    char text[DESCRIBED_LABEL_BYTES] = "";
    for (size_t i = 0, used = 0; i < labels->count && used < sizeof text; i++)
        used += (size_t)snprintf(text + used, sizeof text - used, "%s%s=%s", i ? "," : "",
                                 labels->items[i].key, labels->items[i].value);
    text_drop_partial_character(text);
    char *escaped = text_escape(text);
    text_copy(out, DESCRIBED_LABEL_BYTES, escaped && *escaped ? escaped : "no labels");
    free(escaped);
}

void heap_describe_holders(struct heap *heap, char *out, size_t size)
{
    struct holder holders[EVENT_HOLDERS];
    size_t count = heap_biggest_holders(heap, holders, EVENT_HOLDERS);
    *out = '\0';
    for (size_t i = 0, used = 0; i < count && used < size; i++) {
        char labels[DESCRIBED_LABEL_BYTES];
        describe_labels(holders[i].labels, labels);
        used += (size_t)snprintf(out + used, size - used, "%slease %" PRIu64 " (%s) holds %s",
                                 i ? ", " : "", holders[i].id, labels,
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
        .subject = {subject.id, subject.bytes, labels_share(subject.labels)},
    };
    event->holder_count = heap_biggest_holders(&books->heaps[heap], event->holders, EVENT_HOLDERS);
    for (size_t i = 0; i < event->holder_count; i++)
        labels_share(event->holders[i].labels);
    return error;
}

const struct event *event_after(const struct books *books, uint64_t id)
{
    uint64_t next =
        max_u64(id / books->config.device_count, subtract_floor(books->event_count, MAX_EVENTS));
    return next < books->event_count ? &books->events[next % MAX_EVENTS] : NULL;
}

void events_clear(struct books *books)
{
    for (size_t i = 0; i < MAX_EVENTS; i++)
        event_clear(&books->events[i]);
}
