#include "client/cli/support/name_locations.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/json.h"
#include "client/cli/support/selection.h"
#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

/* How many devices the error about an ambiguous name lists. */
enum { LISTED_LOCATIONS = 4 };

gpupool_error *name_check(const char *name)
{
    json_t *as_utf8 = json_string(name);
    bool is_good = as_utf8 && strlen(name) <= MAX_NAME_BYTES;
    json_decref(as_utf8);
    if (!is_good)
        return error_new(STATUS_INVALID_ARGUMENT, "a name is UTF-8 text of up to %d bytes",
                         MAX_NAME_BYTES);
    return NULL;
}

/* gpupool_list_servers visits a daemon once for each address that the user has given for it. */
static bool is_repeat(const struct name_locations *locations, const struct name_location *location)
{
    for (size_t i = 0; i < locations->count; i++)
        if (locations->items[i].instance_id == location->instance_id &&
            locations->items[i].properties.index == location->properties.index)
            return true;
    return false;
}

static gpupool_error *add_location(struct visit *visit)
{
    struct name_locations *locations = visit->context;
    struct name_location location = {.device = visit->device->device,
                                     .properties = *visit->device->properties,
                                     .stats = *visit->device->stats,
                                     .instance_id = visit->server->instance_id};
    if (*location.properties.unavailable_reason || is_repeat(locations, &location))
        return NULL;
    text_copy(location.tenant, sizeof location.tenant,
              text_or(visit->cli->options.tenant, visit->server->tenant));
    locations->items =
        array_grow(locations->items, sizeof location, locations->count, &locations->capacity);
    locations->items[locations->count++] = location;
    return NULL;
}

bool name_locations_list(struct cli *cli, struct name_locations *out)
{
    *out = (struct name_locations){0};
    for_each_device(cli, add_location, out);
    if (out->count == 0 && !cli->output.has_failed)
        output_failure(&cli->output, no_available_device());
    return out->count > 0;
}

struct look_up {
    struct name_locations *locations;
    struct name_location *location;
};

static int note_name(const gpupool_name_info *name, void *context)
{
    const struct look_up *look_up = context;
    struct name_location *location = look_up->location;
    if (strcmp(name->tenant, location->tenant) == 0) {
        location->has_name = true;
        location->is_sealed = name->sealed;
    } else if (!look_up->locations->other_tenant) {
        look_up->locations->other_tenant = text_of("%s", name->tenant);
    }
    return location->has_name;
}

bool name_locations_look_up(struct cli *cli, struct name_locations *locations, const char *name)
{
    size_t kept = 0;
    uint64_t denying_instance = 0;
    free(locations->other_tenant);
    locations->other_tenant = NULL;
    for (size_t i = 0; i < locations->count; i++) {
        struct name_location location = locations->items[i];
        /* A role holds for the whole server, so its other devices would refuse too. */
        if (location.instance_id == denying_instance)
            continue;
        location.has_name = false;
        gpupool_error *error = gpupool_name_lookup(cli->client, location.device, name, note_name,
                                                   &(struct look_up){locations, &location});
        if (error)
            output_error(&cli->output, location.properties.server, error);
        else
            locations->items[kept++] = location;
        if (error_is(error, STATUS_PERMISSION_DENIED))
            denying_instance = location.instance_id;
        error_free(error);
    }
    locations->count = kept;
    return kept > 0;
}

static gpupool_error *name_is_ambiguous(const struct name_locations *locations, const char *name,
                                        size_t count)
{
    char *list = NULL;
    size_t listed = 0;
    for (size_t i = 0; i < locations->count && listed < LISTED_LOCATIONS; i++) {
        const struct name_location *location = &locations->items[i];
        if (location->has_name) {
            text_join(&list, ", ", "%s of %s", location->properties.uuid,
                      location->properties.server);
            listed++;
        }
    }
    if (count > listed)
        text_join(&list, ", ", "...");
    gpupool_error *error =
        error_new(STATUS_INVALID_ARGUMENT,
                  "\"%s\" is ambiguous: %zu devices have it; choose with --device or --server: %s",
                  name, count, list);
    free(list);
    return error;
}

gpupool_error *name_locations_find(const struct name_locations *locations, const char *name,
                                   const struct name_location **out)
{
    size_t count = 0;
    for (size_t i = 0; i < locations->count; i++) {
        if (locations->items[i].has_name) {
            *out = &locations->items[i];
            count++;
        }
    }
    if (count == 1)
        return NULL;
    if (count > 1)
        return name_is_ambiguous(locations, name, count);
    if (locations->other_tenant)
        return error_new(STATUS_NOT_FOUND,
                         "there is no name \"%s\" in this tenant; the tenant %s has one", name,
                         locations->other_tenant);
    return error_new(STATUS_NOT_FOUND, "there is no name \"%s\"; see gpupool names", name);
}

void name_locations_free(struct name_locations *locations)
{
    free(locations->items);
    free(locations->other_tenant);
}

void report_name(struct cli *cli, const struct name_location *location, const char *name,
                 const char *verb, uint64_t size_bytes)
{
    if (cli->output.is_json) {
        json_t *item = output_item(location->properties.server);
        set_text(item, "device", location->properties.uuid);
        set_text(item, "name", name);
        if (size_bytes != GPUPOOL_UNLIMITED)
            set_number(item, "size_bytes", size_bytes);
        output_json(&cli->output, item);
        return;
    }
    output_count_item(&cli->output);
    text_print_safely(stdout, name);
    if (size_bytes != GPUPOOL_UNLIMITED)
        printf(" (%s)", format_size(size_bytes).text);
    printf(" %s device %u of ", verb, location->properties.index);
    text_print_safely(stdout, location->properties.server);
    putchar('\n');
}
