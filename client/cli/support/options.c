#include "client/cli/support/options.h"

#include <stdlib.h>

#include "client/cli/support/strings.h"
#include "common/text.h"
#include "common/units.h"

struct options options_default(void)
{
    return (struct options){.grace = 10 * SECOND,
                            .stops_on_loss = true,
                            .interval = SECOND,
                            .role = "user",
                            .quota_bytes = GPUPOOL_UNLIMITED};
}

void options_free(struct options *options)
{
    free(options->operands.items);
    free(options->hosts.items);
    free(options->servers);
}

char *options_copy_servers(const struct options *options)
{
    const char *servers = text_or(options->servers, text_from_environment("GPUPOOL_SERVERS"));
    return text_of("%s", text_or(servers, ""));
}

gpupool_fit_options options_fit_conditions(const struct options *options)
{
    return (gpupool_fit_options){.struct_size = sizeof(gpupool_fit_options),
                                 .compute_capability_major = options->capability.major,
                                 .compute_capability_minor = options->capability.minor,
                                 .needs_bf16 = options->needs_bf16,
                                 .needs_fp8 = options->needs_fp8,
                                 .name = options->name,
                                 .device = options->device,
                                 .tenant = options->tenant,
                                 .count = max_u64(options->count, 1),
                                 .same_host = options->same_host};
}

gpupool_error *parse_lease_id(const char *text, uint64_t *out)
{
    if (!parse_u64(text, out) || *out == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a lease's id", text);
    return NULL;
}
