#include "client/dra/slice.h"

#include "client/dra/json_path.h"
#include "common/text.h"

enum { MAX_ATTRIBUTE_BYTES = 64 };

struct slice_name slice_name_of(const struct options *options, const struct offer *offer)
{
    struct slice_name name;
    (void)snprintf(name.text, sizeof name.text, "%s-%s-%s", options->node_name,
                   options->driver_name, device_label(offer->properties.uuid).text);
    return name;
}

static void set_text(json_t *attributes, const char *name, const char *text)
{
    char cut[MAX_ATTRIBUTE_BYTES + 1];
    text_copy(cut, sizeof cut, text);
    json_object_set_new(attributes, name, json_pack("{ss}", "string", cut));
}

static void set_number(json_t *attributes, const char *name, json_int_t number)
{
    json_object_set_new(attributes, name, json_pack("{sI}", "int", number));
}

static void set_switch(json_t *attributes, const char *name, uint32_t value)
{
    json_object_set_new(attributes, name, json_pack("{sb}", "bool", value != 0));
}

/* Every device has them all, since a selector that names a missing one fails. */
static json_t *describe_attributes(const gpupool_device_properties *device)
{
    json_t *attributes = json_pack("{s{so}}", "computeCapability", "version",
                                   json_sprintf("%d.%d.0", device->compute_capability_major,
                                                device->compute_capability_minor));
    set_text(attributes, "uuid", device->uuid);
    set_text(attributes, "name", device->name);
    set_text(attributes, "kind", device->kind == GPUPOOL_DEVICE_CUDA ? "cuda" : "cpu");
    set_text(attributes, "driverVersion", device->driver_version);
    set_number(attributes, "index", device->index);
    set_number(attributes, "totalMemoryBytes", (json_int_t)device->total_memory_bytes);
    set_number(attributes, "smCount", device->sm_count);
    set_switch(attributes, "hasTensorCores", device->has_tensor_cores);
    set_switch(attributes, "supportsFp16", device->supports_fp16);
    set_switch(attributes, "supportsBf16", device->supports_bf16);
    set_switch(attributes, "supportsFp8", device->supports_fp8_e4m3);
    return attributes;
}

static json_t *describe_device(const struct offer *offer)
{
    struct formatted all = quantity_format(offer->bytes), step = quantity_format(CAPACITY_STEP);
    json_t *range = json_pack("{ss}", "min", step.text);
    /* The API server wants room for one step above the minimum. */
    if (offer->bytes > CAPACITY_STEP)
        json_object_set_new(range, "step", json_string(step.text));
    return json_pack("{ss sb so s{s{ss s{ss so}}}}", "name",
                     device_label(offer->properties.uuid).text, "allowMultipleAllocations", true,
                     "attributes", describe_attributes(&offer->properties), "capacity", "memory",
                     "value", all.text, "requestPolicy", "default", all.text, "validRange", range);
}

json_t *slice_describe(const struct options *options, const char *node_uid,
                       const struct offer *offer, const json_t *previous)
{
    json_t *owner = json_pack("{ss ss ss ss sb}", "apiVersion", "v1", "kind", "Node", "name",
                              options->node_name, "uid", node_uid, "controller", true);
    json_int_t generation = json_integer_value(json_at(previous, "spec.pool.generation"));
    json_t *pool = json_pack("{ss sI si}", "name",
                             pool_name_of(options, device_label(offer->properties.uuid).text).text,
                             "generation", generation < INT64_MAX ? generation + 1 : generation,
                             "resourceSliceCount", 1);
    return json_pack("{ss ss s{ss s[o]} s{ss ss so s[o]}}", "apiVersion", "resource.k8s.io/v1",
                     "kind", "ResourceSlice", "metadata", "name",
                     slice_name_of(options, offer).text, "ownerReferences", owner, "spec", "driver",
                     options->driver_name, "nodeName", options->node_name, "pool", pool, "devices",
                     describe_device(offer));
}

static const json_t *device_of(const json_t *slice)
{
    return json_array_get(json_at(slice, "spec.devices"), 0);
}

uint64_t slice_bytes(const json_t *slice)
{
    uint64_t bytes;
    return quantity_parse(json_text_at(device_of(slice), "capacity.memory.value"), &bytes) ? bytes
                                                                                           : 0;
}

bool slice_has_attributes(const json_t *slice, const struct offer *offer)
{
    json_t *wanted = describe_attributes(&offer->properties);
    bool has_them = json_equal(wanted, json_at(device_of(slice), "attributes"));
    json_decref(wanted);
    return has_them;
}

bool slice_is_shared(const json_t *slice)
{
    return json_is_true(json_at(device_of(slice), "allowMultipleAllocations")) &&
           json_at(device_of(slice), "capacity.memory.requestPolicy");
}
