#include "client/cli/places.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"

enum { LISTED_PLACES = 4 };

static struct survey {
    struct places *places;
    const char *name;
} survey;

gpupool_error *name_check(const char *name)
{
    json_t *as_utf8 = json_string(name);
    bool is_good = as_utf8 && strlen(name) <= MAX_NAME_BYTES;
    json_decref(as_utf8);
    return is_good ? NULL
                   : error_new(STATUS_INVALID_ARGUMENT, "a name is UTF-8 text of up to %d bytes",
                               MAX_NAME_BYTES);
}

static int note_name(const gpupool_name_info *name, void *context)
{
    struct place *place = context;
    if (strcmp(name->name, survey.name) != 0)
        return 0;
    if (strcmp(name->tenant, place->tenant) == 0) {
        place->has_name = true;
        place->is_sealed = name->sealed;
    } else if (!survey.places->other_tenant) {
        survey.places->other_tenant = text_of("%s", name->tenant);
    }
    return place->has_name;
}

/* One daemon may be listed under two addresses. */
static bool is_repeat(const struct places *places, const struct place *place)
{
    for (size_t i = 0; i < places->count; i++)
        if (places->items[i].instance_id == place->instance_id &&
            places->items[i].properties.index == place->properties.index)
            return true;
    return false;
}

static gpupool_error *add_place(struct cli *cli, const gpupool_server_info *server,
                                const gpupool_device_info *device)
{
    struct places *places = survey.places;
    struct place place = {.device = device->device,
                          .properties = *device->properties,
                          .stats = *device->stats,
                          .instance_id = server->instance_id};
    if (*place.properties.unavailable_reason || is_repeat(places, &place))
        return NULL;
    text_copy(place.tenant, sizeof place.tenant, cli->tenant ? cli->tenant : server->tenant);
    TRY(gpupool_list_names(cli->client, device->device, note_name, &place));
    places->items = or_exit(reallocarray(places->items, places->count + 1, sizeof place));
    places->items[places->count++] = place;
    return NULL;
}

bool places_survey(struct cli *cli, const char *name, struct places *out)
{
    *out = (struct places){0};
    survey = (struct survey){.places = out, .name = name};
    for_each_device(cli, NULL, add_place);
    survey = (struct survey){0};
    if (out->count == 0 && !cli->has_failed)
        output_failure(
            cli, error_new(STATUS_DEVICE_FAILED, "no device is available; see gpupool devices"));
    return out->count > 0;
}

static gpupool_error *ambiguous(const struct places *places, const char *name, size_t count)
{
    char *text = NULL;
    size_t size, listed = 0;
    FILE *stream = or_exit(open_memstream(&text, &size));
    for (size_t i = 0; i < places->count && listed < LISTED_PLACES; i++)
        if (places->items[i].has_name)
            (void)fprintf(stream, "%s%s of %s", listed++ ? ", " : "",
                          places->items[i].properties.uuid, places->items[i].properties.server);
    (void)fclose(stream);
    gpupool_error *error = error_new(
        STATUS_INVALID_ARGUMENT,
        "\"%s\" is ambiguous: %zu devices have it; choose with --device or --server: %s%s", name,
        count, (char *)or_exit(text), count > listed ? ", ..." : "");
    free(text);
    return error;
}

gpupool_error *places_find(const struct places *places, const char *name, const struct place **out)
{
    size_t count = 0;
    for (size_t i = 0; i < places->count; i++) {
        if (places->items[i].has_name) {
            *out = &places->items[i];
            count++;
        }
    }
    if (count)
        return count == 1 ? NULL : ambiguous(places, name, count);
    if (places->other_tenant)
        return error_new(STATUS_NOT_FOUND,
                         "there is no name \"%s\" in this tenant; the tenant %s has one", name,
                         places->other_tenant);
    return error_new(STATUS_NOT_FOUND, "there is no name \"%s\"; see gpupool names", name);
}

void places_free(struct places *places)
{
    free(places->items);
    free(places->other_tenant);
}

void report_name(struct cli *cli, const struct place *place, const char *name, const char *verb,
                 uint64_t size_bytes)
{
    if (cli->json) {
        json_t *item = output_item(place->properties.server);
        set_text(item, "device", place->properties.uuid);
        set_text(item, "name", name);
        if (size_bytes != GPUPOOL_UNLIMITED)
            set_number(item, "size_bytes", size_bytes);
        output_json(cli, item);
        return;
    }
    cli->item_count++;
    text_print_safely(stdout, name);
    if (size_bytes != GPUPOOL_UNLIMITED)
        printf(" (%s)", format_size(size_bytes).text);
    printf(" %s device %u of ", verb, place->properties.index);
    text_print_safely(stdout, place->properties.server);
    putchar('\n');
}
