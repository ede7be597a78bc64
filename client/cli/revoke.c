/* gpupool revoke: ends a lease, on whichever server has it. */
#include "client/cli/cli.h"

struct revocation {
    struct cli *cli;
    const char *server;
};

gpupool_error *check_revoke(struct cli *cli)
{
    if (!parse_u64(cli->operands.items[0], &cli->lease_id) || cli->lease_id == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a lease's id",
                         cli->operands.items[0]);
    return NULL;
}

static void show_mappings(struct cli *cli, const gpupool_revocation_info *revocation)
{
    printf("%s is still mapped, and stays taken until these processes let go or die:\n",
           format_size(revocation->mapped_bytes).text);
    cli->has_many_servers = false;
    output_headings(cli, (const char *[]){"ALLOCATION", "SIZE", "LEASE", "LABELS", NULL});
    for (size_t i = 0; i < revocation->listed_mapping_count; i++) {
        const gpupool_mapping_info *mapping = revocation->mappings[i];
        table_cell(&cli->table, "%" PRIu64, mapping->allocation_id);
        table_cell(&cli->table, "%s", format_size(mapping->active_bytes).text);
        table_cell(&cli->table, "%" PRIu64, mapping->lease_id);
        labels_cell(&cli->table, mapping->labels, mapping->label_count);
    }
    table_end(&cli->table);
    if (revocation->mapping_count > revocation->listed_mapping_count)
        printf("and %" PRIu64 " more; see gpupool allocations\n",
               revocation->mapping_count - revocation->listed_mapping_count);
}

static int show_revocation(const gpupool_revocation_info *revocation, void *context)
{
    const struct revocation *asked = context;
    struct cli *cli = asked->cli;
    if (cli->json) {
        json_t *item = output_item(asked->server);
        set_number(item, "lease_id", cli->lease_id);
        set_number(item, "held_bytes", revocation->held_bytes);
        set_number(item, "mapped_bytes", revocation->mapped_bytes);
        set_number(item, "mapping_count", revocation->mapping_count);
        json_object_set_new(item, "mappings",
                            mappings_json(revocation->mappings, revocation->listed_mapping_count));
        output_json(cli, item);
        return 0;
    }
    cli->item_count++;
    printf("lease %" PRIu64 " revoked; it held %s\n", cli->lease_id,
           format_size(revocation->held_bytes).text);
    if (revocation->mapping_count)
        show_mappings(cli, revocation);
    return 0;
}

static bool has_refusal;

static gpupool_error *revoke_on(struct cli *cli, const gpupool_server_info *server,
                                const gpupool_device_info *device)
{
    /* Any of a server's devices stands for all of them. */
    if (cli->item_count || device != server->devices[0])
        return NULL;
    gpupool_error *error =
        gpupool_lease_revoke(cli->client, device->device, cli->lease_id, show_revocation,
                             &(struct revocation){cli, server->server});
    if (error_is(error, STATUS_LEASE_LOST)) {
        gpupool_error_free(error);
        return NULL;
    }
    has_refusal |= error != NULL;
    return error;
}

void run_revoke(struct cli *cli)
{
    output_begin(cli, "revocations");
    for_each_device(cli, NULL, revoke_on);
    if (cli->item_count == 0 && cli->has_answer && !has_refusal)
        output_failure(cli, error_new(STATUS_LEASE_LOST,
                                      "there is no lease %" PRIu64 "; see gpupool leases",
                                      cli->lease_id));
}
