#include "common/gpu_models.h"

#include <string.h>
#include <strings.h>

#include "common/text.h"
#include "common/units.h"

#define MIN_GPU_BYTES (64 * MIB)
#define MAX_GPU_BYTES TIB

/* Sizes are those of published deviceQuery and nvidia-smi output, so not multiples of 2 MiB. */
static const struct gpu_model models[] = {
    {"h100", "NVIDIA H100 80GB HBM3", 9, 0, 132, false, 84942979072, 551 * MIB, 128 * GIB,
     520 * MIB},
    {"a100", "NVIDIA A100-SXM4-80GB", 8, 0, 108, false, 84987740160, 869 * MIB, 128 * GIB,
     416 * MIB},
    {"t4", "Tesla T4", 7, 5, 40, false, 15843721216, 388 * MIB, 256 * MIB, 104 * MIB},
    {"gtx1650", "NVIDIA GeForce GTX 1650", 7, 5, 14, false, 4093509632, 192 * MIB, 256 * MIB,
     64 * MIB},
    {"mig", "NVIDIA A100-SXM4-80GB MIG 1g.10gb", 8, 0, 14, true, 9728 * MIB, 0, 16 * GIB, 64 * MIB},
};

static gpupool_error *parse_item(char *item, struct gpu_model *out)
{
    const char *key = text_trim(strsep(&item, ":"));
    for (size_t i = 0; i < COUNT_OF(models); i++) {
        if (strcasecmp(key, models[i].key) != 0)
            continue;
        *out = models[i];
        if (item)
            TRY(parse_size(item, &out->total_bytes));
        out->context_bytes = min_u64(out->context_bytes, out->total_bytes / 16);
        return NULL;
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not h100, a100, t4, gtx1650 or mig", key);
}

gpupool_error *gpu_models_parse(const char *list, struct gpu_model out[MAX_GPUS], int *out_count)
{
    char copy[GPU_LIST_BYTES], *rest = copy;
    int count = 0;
    if (strlen(list) >= sizeof copy)
        return error_new(STATUS_INVALID_ARGUMENT, "the list is too long");
    text_copy(copy, sizeof copy, list);
    for (char *item = text_next_item(&rest); item; item = text_next_item(&rest)) {
        if (count == MAX_GPUS)
            return error_new(STATUS_INVALID_ARGUMENT, "there are more than %d GPUs", MAX_GPUS);
        TRY(parse_item(item, &out[count++]));
    }
    *out_count = count;
    return NULL;
}

gpupool_error *gpu_models_check(const char *list)
{
    struct gpu_model gpus[MAX_GPUS] = {{0}};
    int count = 0;
    TRY(gpu_models_parse(list, gpus, &count));
    if (count == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "it needs GPUs, such as h100,t4");
    for (int i = 0; i < count; i++)
        if (gpus[i].total_bytes < MIN_GPU_BYTES || gpus[i].total_bytes > MAX_GPU_BYTES)
            return error_new(STATUS_INVALID_ARGUMENT, "%s is not from %s to %s",
                             format_size(gpus[i].total_bytes).text, format_size(MIN_GPU_BYTES).text,
                             format_size(MAX_GPU_BYTES).text);
    return NULL;
}
