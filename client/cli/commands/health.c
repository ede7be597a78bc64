/* gpupool health: asks each server whether it is ready and alive. */
#include "client/cli/support/command.h"
#include "client/cli/support/json.h"

static const char *status_text(bool is_serving)
{
    return is_serving ? "serving" : "not_serving";
}

static int show_health(const gpupool_health_info *health, void *context)
{
    struct cli *cli = context;
    if (health->error) {
        output_error(&cli->output, health->server, health->error);
        return 0;
    }
    const char *readiness = status_text(health->ready);
    const char *liveness = status_text(health->live);
    cli->output.has_answer = true;
    if (!health->ready || !health->live)
        cli->output.has_failed = true;
    if (cli->output.is_json) {
        json_t *item = output_item(health->server);
        set_text(item, "status", readiness);
        set_text(item, "liveness", liveness);
        output_json(&cli->output, item);
    } else {
        struct table *table = output_begin_row(&cli->output, health->server);
        table_cell(table, "%s", readiness);
        table_cell(table, "%s", liveness);
    }
    return 0;
}

static int run_health(struct cli *cli)
{
    output_begin(&cli->output, "servers");
    cli->output.shows_servers = true; /* The rows are about servers, so even one is named. */
    output_headings(&cli->output, (const char *[]){"STATUS", "LIVENESS", NULL});
    output_failure(&cli->output, gpupool_list_health(cli->client, show_health, cli));
    return output_end(&cli->output);
}

const struct command health_command = {
    .name = "health",
    .summary = "check that the servers are serving",
    .run = run_health,
};
