#include "client/cli/commands/run/visible_gpus.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/driver_child.h"
#include "client/cli/support/strings.h"
#include "common/address.h"
#include "common/cuda/driver.h"
#include "common/text.h"
#include "common/uuid.h"

enum { UUID_PREFIX_BYTES = sizeof "GPU-" - 1 };

static void add_uuid(struct visible_gpus *visible, const char *uuid)
{
    size_t used = strlen(visible->uuids);
    if (used + strlen(uuid) + strlen(",") < sizeof visible->uuids)
        (void)snprintf(visible->uuids + used, sizeof visible->uuids - used, "%s,", uuid);
}

static gpupool_error *add_from_driver(struct visible_gpus *visible)
{
    int count = 0;
    TRY(CUDA(cuDeviceGetCount, &count));
    for (int ordinal = 0; ordinal < count; ordinal++) {
        CUdevice device = 0;
        CUuuid uuid = {{0}};
        char text[64];
        TRY(CUDA(cuDeviceGet, &device, ordinal));
        TRY(CUDA(cuDeviceGetUuid_v2, &uuid, device));
        format_uuid(text, sizeof text, "GPU-", (const uint8_t *)uuid.bytes);
        add_uuid(visible, text);
    }
    return NULL;
}

static bool is_uuid(const char *text)
{
    return (strncmp(text, "GPU-", UUID_PREFIX_BYTES) == 0 ||
            strncmp(text, "MIG-", UUID_PREFIX_BYTES) == 0) &&
           text[UUID_PREFIX_BYTES];
}

/* Without a driver, as outside a container that has one, only UUIDs can be understood. As for CUDA,
 * the list ends at the first entry that is not understood. Gives whether there was no such entry.
 */
static bool add_from_text(struct visible_gpus *visible)
{
    char *copy = text_of("%s", visible->setting), *rest = copy;
    const char *item = text_next_item(&rest);
    for (; item && is_uuid(item); item = text_next_item(&rest))
        add_uuid(visible, item);
    free(copy);
    return !item;
}

/* Only the driver knows what an index means in the caller's order, container and cgroup. */
static void interpret(void *answer)
{
    struct visible_gpus *visible = answer;
    gpupool_error *error = cuda_load();
    bool has_driver = cuda.cuInit != NULL;
    /* The list is complete despite an error if the driver sees no GPU, or if no driver is needed.
     */
    bool is_complete;
    if (has_driver)
        is_complete = error_is(error, STATUS_NOT_FOUND);
    else
        is_complete = add_from_text(visible);
    if (!error)
        error = add_from_driver(visible);
    if (error && !is_complete)
        text_copy(visible->failure, sizeof visible->failure, error->message);
    error_free(error);
}

void visible_gpus_find(struct visible_gpus *out)
{
    *out = (struct visible_gpus){.setting = getenv("CUDA_VISIBLE_DEVICES")};
    if (!out->setting || !*out->setting)
        return;
    gpupool_error *error = ask_driver_in_child(interpret, out, sizeof *out);
    if (error)
        text_copy(out->failure, sizeof out->failure, error->message);
    error_free(error);
}

bool is_local_gpu(const gpupool_device_properties *device)
{
    struct address address = {0};
    error_free(address_parse(device->server, &address));
    return device->kind == GPUPOOL_DEVICE_CUDA && address_is_local(&address);
}

/* The digits alone count, since the driver does not say which UUIDs are those of MIG instances. */
static bool is_listed(const struct visible_gpus *visible, const char *uuid)
{
    if (!is_uuid(uuid))
        return false;
    for (const char *item = visible->uuids; *item; item = strchr(item, ',') + 1) {
        const char *digits = item + UUID_PREFIX_BYTES;
        if (strncasecmp(digits, uuid + UUID_PREFIX_BYTES, strcspn(digits, ",")) == 0)
            return true;
    }
    return false;
}

bool is_hidden_gpu(const struct visible_gpus *visible, const gpupool_device_properties *device)
{
    return visible->setting && is_local_gpu(device) && !is_listed(visible, device->uuid);
}
