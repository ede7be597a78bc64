#include "client/src/fits.h"

#include <stdlib.h>
#include <strings.h>

#include "client/src/decode.h"
#include "common/text.h"
#include "common/units.h"

#define RESERVATION_UNIT_BYTES (2 * MIB)

gpupool_error *demand_read(uint64_t size_bytes, const gpupool_fit_options *options,
                           struct demand *out)
{
    *out = (struct demand){.device_index = UINT64_MAX};
    TRY(read_options(options, &out->options, sizeof out->options));
    if (size_bytes > MAX_SIZE_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "%s is more than any device can have",
                         format_size(size_bytes).text);
    if (out->options.compute_capability_major < 0 || out->options.compute_capability_minor < 0)
        return error_new(STATUS_INVALID_ARGUMENT, "a compute capability cannot be negative");
    out->size_bytes = round_up(size_bytes, RESERVATION_UNIT_BYTES);
    out->options.count = max_u64(out->options.count, 1);
    if (out->options.tenant && !*out->options.tenant)
        out->options.tenant = NULL;

    char device[sizeof out->device];
    text_copy(device, sizeof device, out->options.device ? out->options.device : "");
    text_copy(out->device, sizeof out->device, text_trim(device));
    uint64_t index;
    if (parse_u64(out->device, &index))
        out->device_index = index;
    if (*out->device && out->options.count > 1)
        return error_new(STATUS_INVALID_ARGUMENT, "one device is named, but %zu are asked for",
                         out->options.count);
    return NULL;
}

bool demand_includes(const struct server *server, const void *demand)
{
    return !((const struct demand *)demand)->options.local || address_is_local(&server->address);
}

static bool is_named(const struct demand *demand, const PbDeviceProperties *properties)
{
    return !*demand->device || properties->index == demand->device_index ||
           strcasecmp(properties->uuid, demand->device) == 0;
}

static bool suits(const struct demand *demand, const PbDeviceProperties *properties)
{
    const gpupool_fit_options *wanted = &demand->options;
    bool is_capable = properties->compute_capability_major == wanted->compute_capability_major
                          ? properties->compute_capability_minor >= wanted->compute_capability_minor
                          : properties->compute_capability_major > wanted->compute_capability_major;
    return is_capable && is_named(demand, properties) &&
           (!wanted->needs_bf16 || properties->supports_bf16) &&
           (!wanted->needs_fp8 || properties->supports_fp8_e4m3) &&
           (!wanted->name || strcasestr(properties->name, wanted->name));
}

/* What a tenant's quota leaves; with NULL, the least that any listed tenant's does. */
static uint64_t quota_left(const PbMemoryStats *stats, const char *name)
{
    uint64_t left = UINT64_MAX;
    for (size_t i = 0; i < stats->n_tenants; i++) {
        const PbTenantStats *tenant = stats->tenants[i];
        if (tenant->quota_bytes && (!name || strcmp(tenant->tenant, name) == 0))
            left = min_u64(left, subtract_floor(tenant->quota_bytes->value, tenant->used_bytes));
    }
    return left;
}

static bool has_tenant(const PbMemoryStats *stats, const char *name)
{
    for (size_t i = 0; i < stats->n_tenants; i++)
        if (strcmp(stats->tenants[i]->tenant, name) == 0)
            return true;
    return false;
}

/* An observer may take nothing, and so asks on behalf of others. */
static uint64_t room_of(const struct demand *demand, const struct answer *answer,
                        const PbMemoryStats *stats)
{
    bool is_observer = answer->reply->role == GPUPOOL__V1__ROLE__ROLE_OBSERVER;
    uint64_t room =
        min_u64(stats->reservable_bytes, is_observer ? UINT64_MAX : stats->allowance_bytes);
    if (demand->options.tenant)
        room = min_u64(room, quota_left(stats, demand->options.tenant));
    return round_down(room, RESERVATION_UNIT_BYTES);
}

static enum verdict verdict_on(const struct demand *demand, const struct answer *answer,
                               const PbDevice *device)
{
    const PbMemoryStats *stats = device->stats;
    const char *tenant = demand->options.tenant;
    if (!suits(demand, device->properties) || (tenant && !has_tenant(stats, tenant)))
        return VERDICT_UNSUITED;
    if (*device->properties->unavailable_reason)
        return VERDICT_FAILED;
    if (room_of(demand, answer, stats) >= demand->size_bytes)
        return VERDICT_FITS;
    if (device->properties->total_memory_bytes < demand->size_bytes)
        return VERDICT_TOO_SMALL;
    if (stats->reservable_bytes < demand->size_bytes)
        return VERDICT_FULL;
    bool is_closed = !stats->allowance_bytes && quota_left(stats, demand->options.tenant) > 0;
    return is_closed ? VERDICT_CLOSED : VERDICT_OVER_QUOTA;
}

/* Memory can be mapped only through a server on this host. */
static int nearness(const struct answer *answer)
{
    return address_is_local(&answer->server->address) + address_is_unix(&answer->server->address);
}

/* Whether the same daemon also answered at a nearer address, or at an earlier one as near. */
static bool is_repeat(const struct survey *survey, const struct answer *answer)
{
    for (const struct answer *other = survey->answers; other < survey->answers + survey->count;
         other++)
        if (!other->error && other->reply->instance_id == answer->reply->instance_id &&
            nearness(other) + (other < answer) > nearness(answer))
            return true;
    return false;
}

/* Ties go by the order of the servers, so that racing clients want the same devices first. */
static int compare_fits(const void *first, const void *second)
{
    const struct fit *a = first, *b = second;
    if (a->room_bytes != b->room_bytes)
        return compare_u64(a->room_bytes, b->room_bytes);
    if (a->answer != b->answer)
        return a->answer < b->answer ? -1 : 1;
    return compare_u64(a->position, b->position);
}

gpupool_error *fits_judge(gpupool_client *client, const struct demand *demand,
                          const struct survey *survey, struct fits *out)
{
    *out = (struct fits){.demand = demand, .survey = survey};
    if (demand->device_index != UINT64_MAX && gpupool_server_count(client) > 1)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "with several servers, name a device by its UUID");
    size_t most = 1;
    for (size_t i = 0; i < survey->count; i++)
        most += survey->answers[i].error ? 0 : survey->answers[i].reply->n_devices;
    if (!(out->list = calloc(most, sizeof *out->list)))
        return error_no_memory();
    for (size_t i = 0; i < survey->count; i++) {
        const struct answer *answer = &survey->answers[i];
        if (answer->error || is_repeat(survey, answer))
            continue;
        for (size_t position = 0; position < answer->reply->n_devices; position++) {
            const PbDevice *device = answer->reply->devices[position];
            out->list[out->count++] =
                (struct fit){answer, position, verdict_on(demand, answer, device),
                             room_of(demand, answer, device->stats)};
        }
    }
    qsort(out->list, out->count, sizeof *out->list, compare_fits);
    return NULL;
}

size_t fits_count(const struct fits *fits, const struct answer *answer, enum verdict least)
{
    size_t count = 0;
    for (size_t i = 0; i < fits->count; i++)
        count += fits->list[i].verdict >= least && (!answer || fits->list[i].answer == answer);
    return count;
}

size_t fits_most_together(const struct fits *fits, enum verdict least)
{
    if (!fits->demand->options.same_host)
        return fits_count(fits, NULL, least);
    size_t most = 0;
    for (size_t i = 0; i < fits->survey->count; i++)
        most = max_u64(most, fits_count(fits, &fits->survey->answers[i], least));
    return most;
}

/* ---- Reasons ---- */

/* Of the devices with a verdict, the one with the most room. */
static const struct fit *roomiest(const struct fits *fits, enum verdict verdict)
{
    for (size_t i = fits->count; i-- > 0;)
        if (fits->list[i].verdict == verdict)
            return &fits->list[i];
    return NULL;
}

static bool has_named_device(const struct fits *fits)
{
    for (size_t i = 0; i < fits->count; i++)
        if (is_named(fits->demand, fit_device(&fits->list[i])->properties))
            return true;
    return false;
}

static gpupool_error *no_such_device(const struct demand *demand)
{
    return error_new(STATUS_NOT_FOUND, "there is no device \"%s\"%s", demand->device,
                     demand->options.local ? " on this host" : "");
}

static gpupool_error *explain_too_few(const struct fits *fits)
{
    const struct fit *failed = roomiest(fits, VERDICT_FAILED);
    uint64_t largest = 0;
    for (size_t i = 0; i < fits->count; i++)
        if (fits->list[i].verdict >= VERDICT_TOO_SMALL)
            largest = max_u64(largest, fit_device(&fits->list[i])->properties->total_memory_bytes);

    if (fits_count(fits, NULL, VERDICT_FULL))
        return error_new(STATUS_NOT_FOUND, "only %zu%s could hold it, however empty",
                         fits_most_together(fits, VERDICT_FULL),
                         fits->demand->options.same_host ? " on any one server" : "");
    if (largest)
        return error_new(STATUS_NOT_FOUND, "the largest suitable device has %s in all",
                         format_size(largest).text);
    if (failed)
        return error_new(STATUS_DEVICE_FAILED, "device %u of %s is unavailable: %s",
                         fit_device(failed)->properties->index,
                         failed->answer->server->address.text,
                         fit_device(failed)->properties->unavailable_reason);
    if (!fits->count)
        return error_new(STATUS_NOT_FOUND, "none of the servers is on this host");
    if (!has_named_device(fits))
        return no_such_device(fits->demand);
    const char *tenant = fits->demand->options.tenant;
    if (tenant && !has_tenant(fit_device(fits->list)->stats, tenant))
        return fits->list->answer->reply->role == GPUPOOL__V1__ROLE__ROLE_USER
                   ? error_new(STATUS_PERMISSION_DENIED, "only an admin may act for \"%s\"", tenant)
                   : error_new(STATUS_NOT_FOUND, "there is no tenant \"%s\"", tenant);
    return error_new(STATUS_NOT_FOUND, "no device meets the conditions (%zu looked at)",
                     fits->count);
}

static gpupool_error *explain_no_room(const struct fits *fits)
{
    const gpupool_fit_options *options = &fits->demand->options;
    const struct fit *capped = roomiest(fits, VERDICT_OVER_QUOTA);
    const struct fit *full = roomiest(fits, VERDICT_FULL);
    const struct fit *closed = roomiest(fits, VERDICT_CLOSED);
    if (capped && fits_most_together(fits, VERDICT_OVER_QUOTA) >= options->count)
        return error_new(STATUS_QUOTA_EXCEEDED, "the quota%s%s leaves %s on device %u of %s",
                         options->tenant ? " of " : "", options->tenant ? options->tenant : "",
                         format_size(capped->room_bytes).text,
                         fit_device(capped)->properties->index,
                         capped->answer->server->address.text);
    if (fits_count(fits, NULL, VERDICT_FITS))
        return error_new(STATUS_OUT_OF_MEMORY, "it fits on only %zu%s",
                         fits_most_together(fits, VERDICT_FITS),
                         options->same_host ? " of any one server" : "");
    if (closed)
        return error_new(STATUS_OUT_OF_MEMORY, "%s has room, but is shutting down",
                         closed->answer->server->address.text);
    if (!full)
        return error_new(STATUS_OUT_OF_MEMORY, "no device has room");
    return error_new(STATUS_OUT_OF_MEMORY, "the most room is %s, on device %u of %s",
                     format_size(full->room_bytes).text, fit_device(full)->properties->index,
                     full->answer->server->address.text);
}

gpupool_error *fits_explain(const struct fits *fits)
{
    return fits_most_together(fits, VERDICT_FULL) < fits->demand->options.count
               ? explain_too_few(fits)
               : explain_no_room(fits);
}

/* ---- The list ---- */

struct fit_visitor {
    int (*visit)(const gpupool_fit_info *, void *);
    void *context;
    bool has_stopped;
};

/* Without a fit, the answer is an error. */
static gpupool_error *visit_one(struct fit_visitor *visitor, const struct answer *answer,
                                const struct fit *fit)
{
    if (visitor->has_stopped)
        return NULL;
    gpupool_server_info *server = NULL;
    TRY(view_server(answer, &server));
    gpupool_fit_info info = {sizeof info, server, fit ? server->devices[fit->position] : NULL,
                             fit ? fit->room_bytes : 0};
    visitor->has_stopped = visitor->visit(&info, visitor->context) != 0;
    free(server);
    return NULL;
}

static gpupool_error *visit_fits(const struct fits *fits, struct fit_visitor visitor)
{
    const gpupool_fit_options *options = &fits->demand->options;
    bool are_enough = fits_count(fits, NULL, VERDICT_FITS) >= options->count, is_any_silent = false;
    for (const struct fit *fit = fits->list; are_enough && fit < fits->list + fits->count; fit++)
        if (fit->verdict == VERDICT_FITS &&
            (!options->same_host || fits_count(fits, fit->answer, VERDICT_FITS) >= options->count))
            TRY(visit_one(&visitor, fit->answer, fit));
    for (size_t i = 0; i < fits->survey->count; i++) {
        if (fits->survey->answers[i].error) {
            is_any_silent = true;
            TRY(visit_one(&visitor, &fits->survey->answers[i], NULL));
        }
    }
    bool is_unknown = *fits->demand->device && !is_any_silent && !has_named_device(fits);
    return is_unknown ? no_such_device(fits->demand) : NULL;
}

gpupool_error *gpupool_list_fits(gpupool_client *client, uint64_t size_bytes,
                                 const gpupool_fit_options *options,
                                 int (*visit)(const gpupool_fit_info *, void *), void *context)
{
    ENTER(client, visit);
    struct demand demand;
    TRY(demand_read(size_bytes, options, &demand));
    struct survey survey;
    struct fits fits = {0};
    gpupool_error *error = survey_devices(
        client, (struct audience){demand_includes, &demand, false}, VIEW_HOLDERS, &survey);
    if (!error && !(error = fits_judge(client, &demand, &survey, &fits)))
        error = visit_fits(&fits, (struct fit_visitor){visit, context, false});
    free(fits.list);
    survey_destroy(&survey);
    return error;
}
