#include "client/cli/support/connect.h"

#include <stdlib.h>
#include <string.h>

#include "common/address.h"
#include "common/text.h"
#include "common/units.h"

enum { UUID_BYTES = sizeof "GPU-12345678-1234-1234-1234-123456789012" - 1 };

struct completion {
    const char *start;
    char uuid[UUID_BYTES + 1];
    bool is_ambiguous;
};

static int note_completions(const gpupool_server_info *server, void *context)
{
    struct completion *completion = context;
    for (size_t i = 0; i < server->device_count; i++) {
        const char *uuid = server->devices[i]->properties->uuid;
        if (strncasecmp(uuid, completion->start, strlen(completion->start)) != 0)
            continue;
        if (*completion->uuid && strcmp(completion->uuid, uuid) != 0)
            completion->is_ambiguous = true;
        text_copy(completion->uuid, sizeof completion->uuid, uuid);
    }
    return 0;
}

static gpupool_error *complete_device(struct cli *cli)
{
    static struct completion completion; /* The options will point into it. */
    if (!cli->options.device || !strchr(cli->options.device, '-') ||
        strlen(cli->options.device) >= UUID_BYTES)
        return NULL;
    completion.start = cli->options.device;
    /* The command itself reports what cannot be reached or found. */
    error_free(gpupool_list_servers(cli->client, note_completions, &completion));
    if (completion.is_ambiguous)
        return error_new(
            STATUS_INVALID_ARGUMENT,
            "--device: several UUIDs start with %s; gpupool devices --json has them whole",
            cli->options.device);
    if (*completion.uuid)
        cli->options.device = completion.uuid;
    return NULL;
}

/* Such an entry may stand for one server now and for several later. */
static bool has_dns_entry(const struct options *options)
{
    char *servers = options_copy_servers(options), *rest = servers;
    bool has_one = false;
    for (char *item = address_next_in_list(&rest); item; item = address_next_in_list(&rest))
        if (strncasecmp(item, "dns:", strlen("dns:")) == 0)
            has_one = true;
    free(servers);
    return has_one;
}

gpupool_error *connect_to_servers(struct cli *cli)
{
    gpupool_options options = {.struct_size = sizeof options,
                               .timeout_ms = cli->options.timeout / MILLISECOND};
    uint64_t index;
    INVARIANT(!cli->client);
    TRY(gpupool_connect(cli->options.servers, &options, &cli->client));
    cli->output.shows_servers =
        gpupool_server_count(cli->client) > 1 || has_dns_entry(&cli->options);
    if (cli->output.shows_servers && cli->options.device && parse_u64(cli->options.device, &index))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "with several servers or a dns: entry, --device takes a UUID");
    return complete_device(cli);
}
