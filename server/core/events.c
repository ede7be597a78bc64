#include "server/core/events.h"

#include <stdio.h>
#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"
#include "server/core/internal.h"

/* Three leases' labels must leave room in one error message. */
enum { DESCRIBED_LABEL_BYTES = 160 };

bool holders_rank(struct holder_summary *list, size_t *count, size_t most,
                  struct holder_summary holder)
{
    size_t at = *count;
    for (; at > 0 && list[at - 1].bytes < holder.bytes; at--)
        if (at < most)
            list[at] = list[at - 1];
    if (at == most)
        return false;
    list[at] = holder;
    if (*count < most)
        (*count)++;
    return true;
}

size_t ledger_biggest_holders(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                              struct holder_summary *out, size_t most)
{
    size_t count = 0;
    FOR_EACH_ACCOUNT (account, ledger, scope) {
        struct lease_heap_usage *next;
        RB_FOREACH (next, heap_usages, &account->rankings[heap]) {
            struct holder_summary holder = holder_of(next->lease, next->usage.active_bytes);
            if (holder_is_in_scope(holder, scope) && !holders_rank(out, &count, most, holder))
                break;
        }
    }
    return count;
}

/* Escaped, since a program may print the message as it is. */
static void describe_labels(const struct labels *labels, char out[DESCRIBED_LABEL_BYTES])
{
    char text[DESCRIBED_LABEL_BYTES];
    labels_describe(labels, text, sizeof text);
    if (*text)
        text_copy(out, DESCRIBED_LABEL_BYTES, text_escaped(text).text);
    else
        text_copy(out, DESCRIBED_LABEL_BYTES, "no labels");
}

void ledger_describe_holders(struct ledger *ledger, struct scope scope, enum heap_kind heap,
                             char *out, size_t size)
{
    struct holder_summary holders[EVENT_HOLDERS];
    size_t count = ledger_biggest_holders(ledger, scope, heap, holders, EVENT_HOLDERS);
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
    for (size_t i = 0; i < event->unheld_count; i++)
        free(event->unheld[i].text);
    free(event->name);
    *event = (struct event){0};
}

static void add_unheld(struct ledger *ledger, struct event *event)
{
    size_t count =
        unheld_names_biggest(ledger, ALL_TENANTS, event->heap, event->unheld, EVENT_HOLDERS);
    for (size_t i = 0; i < count; i++) {
        event->unheld[i].text = strdup(event->unheld[i].text);
        if (!event->unheld[i].text)
            break;
        event->unheld_count++;
    }
    event->unheld_bytes = ledger->heaps[event->heap].unheld_bytes;
}

/* It takes the error. */
static struct event *add_event(struct ledger *ledger, enum event_kind kind,
                               struct holder_summary subject, enum heap_kind heap,
                               gpupool_error *error)
{
    struct tenant_account *account = account_find(ledger, subject.tenant);
    INVARIANT(account);
    struct event *event = &account->events[account->event_count % MAX_EVENTS];
    if (account->event_count++ >= MAX_EVENTS)
        event_clear(event);
    ledger->event_count++;
    labels_retain(subject.labels);
    *event = (struct event){
        .id = ledger->event_count * ID_SLOTS + ledger->config.id_slot,
        .time = ledger->wall_now,
        .kind = kind,
        .error = error,
        .heap = heap,
        .subject = subject,
    };
    event->holder_count =
        ledger_biggest_holders(ledger, ALL_TENANTS, heap, event->holders, EVENT_HOLDERS);
    for (size_t i = 0; i < event->holder_count; i++)
        labels_retain(event->holders[i].labels);
    if (kind == EVENT_REFUSED)
        add_unheld(ledger, event);
    return event;
}

gpupool_error *event_record(struct ledger *ledger, enum event_kind kind,
                            struct holder_summary subject, enum heap_kind heap,
                            gpupool_error *error)
{
    add_event(ledger, kind, subject, heap, error_copy(error));
    return error;
}

gpupool_error *event_record_shortage(struct ledger *ledger, struct scope scope,
                                     struct holder_summary subject, enum heap_kind heap,
                                     gpupool_error *error)
{
    uint64_t bytes = ledger->heaps[heap].unheld_bytes;
    add_event(ledger, EVENT_REFUSED, subject, heap,
              unheld_names_explain(ledger, holder_scope(subject), heap, bytes, error));
    gpupool_error *explained = unheld_names_explain(ledger, scope, heap, bytes, error);
    error_free(error);
    return explained;
}

void event_record_eviction(struct ledger *ledger, const struct name *name, gpupool_error *why)
{
    struct holder_summary subject = {name->writer_id, name_active_bytes(name), name->labels,
                                     name->account->tenant, 0};
    struct event *event =
        add_event(ledger, EVENT_EVICTED, subject, name->allocations[0]->spec.heap, why);
    event->name = strdup(name->text);
}

static const struct event *event_after_in(const struct tenant_account *account, uint64_t id)
{
    uint64_t low = subtract_floor(account->event_count, MAX_EVENTS), high = account->event_count;
    while (low < high) {
        uint64_t middle = low + (high - low) / 2;
        if (account->events[middle % MAX_EVENTS].id > id)
            high = middle;
        else
            low = middle + 1;
    }
    if (low == account->event_count)
        return NULL;
    return &account->events[low % MAX_EVENTS];
}

const struct event *event_after(const struct ledger *ledger, struct scope scope, uint64_t id)
{
    const struct event *first = NULL;
    FOR_EACH_ACCOUNT (account, ledger, scope) {
        const struct event *own = event_after_in(account, id);
        if (own && (!first || own->id < first->id))
            first = own;
    }
    return first;
}

void events_clear(struct tenant_account *account)
{
    for (size_t i = 0; i < min_u64(account->event_count, MAX_EVENTS); i++)
        event_clear(&account->events[i]);
}
