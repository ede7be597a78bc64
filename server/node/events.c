#include "server/node/events.h"

struct event_listing {
    struct listing listing;
    event_visitor *add_event;
};

/* An event records every tenant's holders, and the caller sees only those in its scope. */
static struct holders_info holders_in_scope(const struct event *event, struct scope scope)
{
    _Static_assert((int)EVENT_HOLDERS <= (int)MAX_HOLDERS, "they must all fit");
    struct holders_info seen = {0};
    for (size_t i = 0; i < event->holder_count; i++)
        if (holder_is_in_scope(event->holders[i], scope))
            seen.leases[seen.lease_count++] = event->holders[i];
    for (size_t i = 0; i < event->unheld_count; i++)
        if (scope_includes(scope, event->unheld[i].tenant))
            seen.names[seen.name_count++] = event->unheld[i];
    return seen;
}

static void fill_page(struct page *page, struct device *device, const struct listing *listing)
{
    const struct event_listing *own = CONTAINER_OF(listing, struct event_listing, listing);
    for (;;) {
        const struct event *event = event_after(&device->ledger, page->scope, page->last_id);
        if (!event || !page_takes(page, event->id))
            return;
        /* An eviction is about a name, which a tenant has in common with its guests. */
        INVARIANT(scope_includes(page->scope, event->subject.tenant));
        if (event->kind != EVENT_EVICTED && !holder_is_in_scope(event->subject, page->scope))
            continue;
        struct event_info info = {.id = event->id,
                                  .time = event->time,
                                  .device = device->backend->properties.uuid,
                                  .kind = event->kind,
                                  .error = event->error,
                                  .heap = event->heap,
                                  .subject = event->subject,
                                  .name = event->name ? event->name : "",
                                  .holders = holders_in_scope(event, page->scope),
                                  .unheld_bytes = event->unheld_bytes};
        own->add_event(&page->reply, &info);
    }
}

void node_list_events(const struct caller *caller, struct page_request page,
                      event_visitor *add_event)
{
    struct event_listing own = {{.request = page, .fill = fill_page}, add_event};
    page_serve(caller, &own.listing, sizeof own);
}
