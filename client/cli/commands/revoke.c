/* gpupool revoke: ends a lease, on whichever server has it. */
#include "client/cli/support/command.h"
#include "client/cli/support/json.h"
#include "client/cli/support/lease_format.h"
#include "client/cli/support/selection.h"
#include "common/units.h"

static void show_mappings(struct cli *cli, const gpupool_revocation_info *revocation)
{
    printf("%s is still mapped, and stays taken until these processes let go or die:\n",
           format_size(revocation->mapped_bytes).text);
    cli->output.shows_servers = false;
    output_headings(&cli->output, (const char *[]){"ALLOCATION", "SIZE", "LEASE", "LABELS", NULL});
    for (size_t i = 0; i < revocation->listed_mapping_count; i++) {
        const gpupool_mapping_info *mapping = revocation->mappings[i];
        table_cell(&cli->output.table, "%" PRIu64, mapping->allocation_id);
        table_cell(&cli->output.table, "%s", format_size(mapping->active_bytes).text);
        table_cell(&cli->output.table, "%" PRIu64, mapping->lease_id);
        labels_cell(&cli->output.table, mapping->labels, mapping->label_count);
    }
    table_end(&cli->output.table);
    if (revocation->mapping_count > revocation->listed_mapping_count)
        printf("and %" PRIu64 " more; see gpupool allocations\n",
               revocation->mapping_count - revocation->listed_mapping_count);
}

static int show_revocation(const gpupool_revocation_info *revocation, void *context)
{
    const struct visit *visit = context;
    struct cli *cli = visit->cli;
    if (cli->output.is_json) {
        json_t *item = output_item(visit->server->server);
        set_number(item, "lease_id", cli->options.lease_id);
        set_number(item, "held_bytes", revocation->held_bytes);
        set_number(item, "mapped_bytes", revocation->mapped_bytes);
        set_number(item, "mapping_count", revocation->mapping_count);
        json_object_set_new(item, "mappings",
                            mappings_json(revocation->mappings, revocation->listed_mapping_count));
        output_json(&cli->output, item);
        return 0;
    }
    output_count_item(&cli->output);
    printf("lease %" PRIu64 " revoked; it held %s\n", cli->options.lease_id,
           format_size(revocation->held_bytes).text);
    if (revocation->mapping_count)
        show_mappings(cli, revocation);
    return 0;
}

static gpupool_error *revoke_on_server(struct visit *visit)
{
    struct cli *cli = visit->cli;
    bool *has_refusal = visit->context;
    /* One device is enough to ask a server, and once the lease is revoked none need be asked. */
    if (visit->device != visit->server->devices[0] || cli->output.item_count > 0)
        return NULL;
    gpupool_error *error = gpupool_lease_revoke(cli->client, visit->device->device,
                                                cli->options.lease_id, show_revocation, visit);
    if (error_is(error, STATUS_LEASE_LOST)) {
        error_free(error);
        return NULL;
    }
    if (error)
        *has_refusal = true;
    return error;
}

static gpupool_error *check_revoke(struct options *options)
{
    return parse_lease_id(options->operands.items[0], &options->lease_id);
}

static int run_revoke(struct cli *cli)
{
    bool has_refusal = false;
    output_begin(&cli->output, "revocations");
    for_each_device(cli, revoke_on_server, &has_refusal);
    if (cli->output.item_count == 0 && cli->output.has_answer && !has_refusal)
        output_failure(&cli->output, no_such_lease(cli->options.lease_id));
    return output_end(&cli->output);
}

const struct command revoke_command = {
    .name = "revoke",
    .summary = "end anyone's lease, and show what is still mapped",
    .operands = {"LEASE"},
    .check = check_revoke,
    .run = run_revoke,
};
