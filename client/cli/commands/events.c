/* gpupool events: lists recent refusals, lost leases, evictions and overruns. */
#include <stdlib.h>

#include "client/cli/support/command.h"
#include "client/cli/support/device_format.h"
#include "client/cli/support/json.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

static const char *kind_name(const gpupool_event_info *event)
{
    static const char *const names[] = {"unspecified", "refused", "lease_lost", "evicted",
                                        "overrun"};
    /* A newer server may have more kinds. */
    if (event->kind >= COUNT_OF(names))
        return names[0];
    return names[event->kind];
}

static json_t *unheld_names_json(const gpupool_event_info *event)
{
    json_t *list = new_array();
    for (size_t i = 0; i < event->unheld_name_count; i++) {
        const gpupool_unheld_name_info *name = event->unheld_names[i];
        json_t *item = new_object();
        set_text(item, "name", name->name);
        set_number(item, "active_bytes", name->active_bytes);
        set_text(item, "tenant", name->tenant);
        set_flag(item, "evictable", name->evictable);
        json_array_append_new(list, item);
    }
    return list;
}

static json_t *event_json(const gpupool_device_properties *device, const gpupool_event_info *event)
{
    json_t *item = output_item(device->server), *holders = new_array();
    set_number(item, "id", event->id);
    set_text(item, "device", device->uuid);
    set_text(item, "time", format_time((uint64_t)event->time_ns).text);
    set_text(item, "kind", kind_name(event));
    set_text(item, "reason", event->reason);
    set_text(item, "message", event->message);
    set_number(item, "lease_id", event->lease_id);
    json_object_set_new(item, "labels", labels_json(event->labels, event->label_count));
    set_number(item, "size_bytes", event->size_bytes);
    set_text(item, "heap", name_of_heap(event->heap));
    set_text(item, "tenant", event->tenant);
    for (size_t i = 0; i < event->holder_count; i++) {
        const gpupool_holder_info *lease = event->holders[i];
        json_t *holder = new_object();
        set_number(holder, "lease_id", lease->lease_id);
        set_number(holder, "active_bytes", lease->active_bytes);
        json_object_set_new(holder, "labels", labels_json(lease->labels, lease->label_count));
        set_text(holder, "tenant", lease->tenant);
        json_array_append_new(holders, holder);
    }
    json_object_set_new(item, "holders", holders);
    set_text(item, "name", event->name);
    json_object_set_new(item, "unheld_names", unheld_names_json(event));
    set_number(item, "unheld_bytes", event->unheld_bytes);
    return item;
}

static void print_owner(const char *tenant, const gpupool_label *labels, size_t count)
{
    char *text = labels_text(labels, count);
    text_print_safely(stdout, tenant);
    (void)fputs("  ", stdout);
    text_print_safely(stdout, text);
    putchar('\n');
    free(text);
}

static void print_unheld(const gpupool_unheld_name_info *name)
{
    char *text = text_of("  unheld  %-16s  %s  %s", format_size(name->active_bytes).text,
                         name->tenant, name->name);
    text_print_safely(stdout, text);
    putchar('\n');
    free(text);
}

/* An event is too much for a row, so it gets a paragraph. */
static void print_event(struct output *output, const gpupool_device_properties *device,
                        const gpupool_event_info *event)
{
    if (output->item_count > 0)
        putchar('\n');
    output_count_item(output);
    printf("%s  %s  %s  device %u  ", format_time((uint64_t)event->time_ns).text, kind_name(event),
           format_size(event->size_bytes).text, device->index);
    if (output->shows_servers)
        text_print_safely(stdout, device->server);
    if (*event->name) {
        (void)fputs("\n  name    ", stdout);
        text_print_safely(stdout, event->name);
    }
    printf("\n  lease   %-16" PRIu64 "  ", event->lease_id);
    print_owner(event->tenant, event->labels, event->label_count);
    (void)fputs("  why     ", stdout);
    text_print_safely(stdout, event->message);
    putchar('\n');
    for (size_t i = 0; i < event->holder_count; i++) {
        const gpupool_holder_info *lease = event->holders[i];
        printf("  holder  %-16" PRIu64 "  %s  ", lease->lease_id,
               format_size(lease->active_bytes).text);
        print_owner(lease->tenant, lease->labels, lease->label_count);
    }
    for (size_t i = 0; i < event->unheld_name_count; i++)
        print_unheld(event->unheld_names[i]);
}

static int show_event(const gpupool_event_info *event, void *context)
{
    const struct visit *visit = context;
    struct output *output = &visit->cli->output;
    if (output->is_json)
        output_json(output, event_json(visit->device->properties, event));
    else
        print_event(output, visit->device->properties, event);
    return 0;
}

static gpupool_error *list_events(struct visit *visit)
{
    return gpupool_list_events(visit->cli->client, visit->device->device, show_event, visit);
}

static int run_events(struct cli *cli)
{
    output_begin(&cli->output, "events");
    for_each_device(cli, list_events, NULL);
    return output_end(&cli->output);
}

const struct command events_command = {
    .name = "events",
    .summary = "list refusals, lost leases, evictions and overruns",
    .flags = TAKES(DEVICE),
    .run = run_events,
};
