#include "client/src/fleet/fits.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "client/src/base/struct_size.h"
#include "client/src/fleet/dns_names.h"
#include "common/text.h"
#include "common/units.h"

#define RESERVATION_UNIT_BYTES (2 * MIB)

gpupool_error *fit_request_read(uint64_t size_bytes, const gpupool_fit_options *options,
                                struct fit_request *out)
{
    *out = (struct fit_request){.device_index = UINT64_MAX};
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

    char device[sizeof out->device] = "";
    if (out->options.device)
        text_copy(device, sizeof device, out->options.device);
    text_copy(out->device, sizeof out->device, text_trim(device));
    uint64_t index;
    if (parse_u64(out->device, &index))
        out->device_index = index;
    if (*out->device && out->options.count > 1)
        return error_new(STATUS_INVALID_ARGUMENT, "one device is named, but %zu are asked for",
                         out->options.count);
    return NULL;
}

bool fit_request_includes(const struct server *server, const void *request)
{
    return !((const struct fit_request *)request)->options.local ||
           address_is_local(server->address);
}

static bool is_named(const struct fit_request *request, const PbDeviceProperties *properties)
{
    return !*request->device || properties->index == request->device_index ||
           strcasecmp(properties->uuid, request->device) == 0;
}

static bool suits(const struct fit_request *request, const PbDeviceProperties *properties)
{
    const gpupool_fit_options *wanted = &request->options;
    bool is_capable = properties->compute_capability_major > wanted->compute_capability_major ||
                      (properties->compute_capability_major == wanted->compute_capability_major &&
                       properties->compute_capability_minor >= wanted->compute_capability_minor);
    return is_capable && is_named(request, properties) &&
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
        uint64_t unevictable_bytes = subtract_floor(tenant->used_bytes, tenant->evictable_bytes);
        if (tenant->quota_bytes && (!name || strcmp(tenant->tenant, name) == 0))
            left = min_u64(left, subtract_floor(tenant->quota_bytes->value, unevictable_bytes));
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
static uint64_t room_of(const struct fit_request *request, const struct answer *answer,
                        const PbMemoryStats *stats)
{
    bool is_observer = answer->reply->role == GPUPOOL__V1__ROLE__ROLE_OBSERVER;
    uint64_t room = stats->reservable_bytes;
    if (!is_observer)
        room = min_u64(room, stats->allowance_bytes);
    if (request->options.tenant)
        room = min_u64(room, quota_left(stats, request->options.tenant));
    return round_down(room, RESERVATION_UNIT_BYTES);
}

/* The most that it could hold. The device heap comes first. */
static uint64_t budget_of(const PbDevice *device)
{
    return device->stats->n_heaps ? device->stats->heaps[0]->total_bytes : 0;
}

static enum verdict verdict_on(const struct fit_request *request, const struct answer *answer,
                               const PbDevice *device)
{
    const PbMemoryStats *stats = device->stats;
    const char *tenant = request->options.tenant;
    if (!suits(request, device->properties) || (tenant && !has_tenant(stats, tenant)))
        return VERDICT_UNSUITED;
    if (*device->properties->unavailable_reason)
        return VERDICT_FAILED;
    if (room_of(request, answer, stats) >= request->size_bytes)
        return VERDICT_FITS;
    if (budget_of(device) < request->size_bytes)
        return VERDICT_TOO_SMALL;
    if (stats->reservable_bytes < request->size_bytes)
        return VERDICT_FULL;
    bool is_closed = !stats->allowance_bytes && quota_left(stats, request->options.tenant) > 0;
    return is_closed ? VERDICT_CLOSED : VERDICT_OVER_QUOTA;
}

/* Of a daemon's addresses the nearest counts, since memory can be mapped only on this host. */
static int rank_by_nearness(const struct server *server)
{
    if (address_is_unix(server->address))
        return 2;
    return address_is_local(server->address) ? 1 : 0;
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

gpupool_error *fits_judge(gpupool_client *client, const struct fit_request *request,
                          const struct fanout *fanout, struct fits *out)
{
    *out = (struct fits){.request = request, .fanout = fanout};
    if (request->device_index != UINT64_MAX && dns_names_look_up_and_count(client) > 1)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "with several servers, name a device by its UUID");
    size_t most = 1;
    for (size_t i = 0; i < fanout->count; i++)
        if (!fanout->answers[i].error)
            most += fanout->answers[i].reply->n_devices;
    out->list = calloc(most, sizeof *out->list);
    if (!out->list)
        return error_no_memory();
    for (size_t i = 0; i < fanout->count; i++) {
        const struct answer *answer = &fanout->answers[i];
        if (answer->error || fanout_is_duplicate(fanout, answer, rank_by_nearness))
            continue;
        for (size_t position = 0; position < answer->reply->n_devices; position++) {
            const PbDevice *device = answer->reply->devices[position];
            out->list[out->count++] =
                (struct fit){answer, position, verdict_on(request, answer, device),
                             room_of(request, answer, device->stats)};
        }
    }
    qsort(out->list, out->count, sizeof *out->list, compare_fits);
    return NULL;
}

size_t fits_count(const struct fits *fits, const struct answer *answer, enum verdict least)
{
    size_t count = 0;
    for (size_t i = 0; i < fits->count; i++)
        if (fits->list[i].verdict >= least && (!answer || fits->list[i].answer == answer))
            count++;
    return count;
}

size_t fits_most_together(const struct fits *fits, enum verdict least)
{
    if (!fits->request->options.same_host)
        return fits_count(fits, NULL, least);
    size_t most = 0;
    for (size_t i = 0; i < fits->fanout->count; i++)
        most = max_u64(most, fits_count(fits, &fits->fanout->answers[i], least));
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
        if (is_named(fits->request, fit_device(&fits->list[i])->properties))
            return true;
    return false;
}

static gpupool_error *no_such_device(const struct fit_request *request)
{
    return error_new(STATUS_NOT_FOUND, "there is no device \"%s\"%s", request->device,
                     request->options.local ? " on this host" : "");
}

static gpupool_error *explain_too_few(const struct fits *fits)
{
    const struct fit *failed = roomiest(fits, VERDICT_FAILED);
    uint64_t largest = 0;
    for (size_t i = 0; i < fits->count; i++)
        if (fits->list[i].verdict >= VERDICT_TOO_SMALL)
            largest = max_u64(largest, budget_of(fit_device(&fits->list[i])));

    if (fits_count(fits, NULL, VERDICT_FULL))
        return error_new(STATUS_NOT_FOUND, "only %zu%s could hold it, however empty",
                         fits_most_together(fits, VERDICT_FULL),
                         fits->request->options.same_host ? " on any one server" : "");
    if (largest)
        return error_new(STATUS_NOT_FOUND, "the largest suitable device has %s in all",
                         format_size(largest).text);
    if (failed)
        return error_new(STATUS_DEVICE_FAILED, "device %u of %s is unavailable: %s",
                         fit_device(failed)->properties->index,
                         failed->answer->server->address->text,
                         fit_device(failed)->properties->unavailable_reason);
    if (!fits->count)
        return error_new(STATUS_NOT_FOUND, "none of the servers is on this host");
    if (!has_named_device(fits))
        return no_such_device(fits->request);
    const char *tenant = fits->request->options.tenant;
    if (tenant && !has_tenant(fit_device(fits->list)->stats, tenant)) {
        if (fits->list->answer->reply->role == GPUPOOL__V1__ROLE__ROLE_USER)
            return error_new(STATUS_PERMISSION_DENIED, "only an admin may act for \"%s\"", tenant);
        return error_new(STATUS_NOT_FOUND, "there is no tenant \"%s\"", tenant);
    }
    return error_new(STATUS_NOT_FOUND, "no device meets the conditions (%zu looked at)",
                     fits->count);
}

static gpupool_error *explain_no_room(const struct fits *fits)
{
    const gpupool_fit_options *options = &fits->request->options;
    const struct fit *capped = roomiest(fits, VERDICT_OVER_QUOTA);
    const struct fit *full = roomiest(fits, VERDICT_FULL);
    const struct fit *closed = roomiest(fits, VERDICT_CLOSED);
    if (capped && fits_most_together(fits, VERDICT_OVER_QUOTA) >= options->count)
        return error_new(STATUS_QUOTA_EXCEEDED, "the quota%s%s leaves %s on device %u of %s",
                         options->tenant ? " of " : "", options->tenant ? options->tenant : "",
                         format_size(capped->room_bytes).text,
                         fit_device(capped)->properties->index,
                         capped->answer->server->address->text);
    if (fits_count(fits, NULL, VERDICT_FITS))
        return error_new(STATUS_OUT_OF_MEMORY, "it fits on only %zu%s",
                         fits_most_together(fits, VERDICT_FITS),
                         options->same_host ? " of any one server" : "");
    if (closed)
        return error_new(STATUS_OUT_OF_MEMORY, "%s has room, but is shutting down",
                         closed->answer->server->address->text);
    if (!full)
        return error_new(STATUS_OUT_OF_MEMORY, "no device has room");
    return error_new(STATUS_OUT_OF_MEMORY, "the most room is %s, on device %u of %s",
                     format_size(full->room_bytes).text, fit_device(full)->properties->index,
                     full->answer->server->address->text);
}

gpupool_error *fits_explain(const struct fits *fits)
{
    if (fits_most_together(fits, VERDICT_FULL) < fits->request->options.count)
        return explain_too_few(fits);
    return explain_no_room(fits);
}

gpupool_error *fits_check_named_device(const struct fits *fits)
{
    if (*fits->request->device && !has_named_device(fits))
        return no_such_device(fits->request);
    return NULL;
}
