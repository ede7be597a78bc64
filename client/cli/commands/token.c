/* gpupool token: writes a new token to a file, and prints its section for the daemon's config. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/command.h"
#include "client/cli/support/file_set.h"
#include "client/cli/support/json.h"
#include "client/cli/support/new_token.h"
#include "client/cli/support/strings.h"
#include "common/limits.h"
#include "common/units.h"

#define TENANT_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789._-"

/* It gives the size with a unit only if that is exact. */
static void print_quota(uint64_t quota_bytes)
{
    struct formatted brief = format_size(quota_bytes);
    uint64_t rounded = 0;
    error_free(parse_size(brief.text, &rounded));
    if (rounded == quota_bytes)
        printf("quota = %s\n", brief.text);
    else
        printf("quota = %" PRIu64 "\n", quota_bytes);
}

/* It starts with a line end, since the file that it is added to may lack its last. */
static void print_section(const struct options *options, const struct token *token)
{
    printf("\n[tenant %s]\ntoken_sha256 = %s\nrole = %s\n", options->operands.items[0],
           token->sha256, options->role);
    if (options->quota_bytes != GPUPOOL_UNLIMITED)
        print_quota(options->quota_bytes);
    if (options->may_not_map)
        puts("map = false");
}

static void report_token(struct cli *cli, const char *path, const struct token *token)
{
    if (!cli->output.is_json) {
        output_count_item(&cli->output);
        output_warning(path, "written; give it to the tenant, and add its section to the config");
        print_section(&cli->options, token);
        return;
    }
    json_t *item = new_object();
    set_text(item, "tenant", cli->options.operands.items[0]);
    set_text(item, "token_file", path);
    set_text(item, "token_sha256", token->sha256);
    set_text(item, "role", cli->options.role);
    set_limit(item, "quota_bytes", cli->options.quota_bytes);
    set_flag(item, "map", !cli->options.may_not_map);
    output_json(&cli->output, item);
}

static gpupool_error *check_token(struct options *options)
{
    const char *tenant = options->operands.items[0];
    size_t length = strspn(tenant, TENANT_CHARACTERS);
    if (tenant[length] || length > MAX_TENANT_NAME_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "\"%s\" is not a tenant's name: use up to %d letters, digits, dots, "
                         "dashes and underscores",
                         tenant, MAX_TENANT_NAME_BYTES);
    if (options->output_path && strcmp(options->output_path, "-") == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "--output: stdout is for the config section");
    return NULL;
}

static char *token_path(const struct options *options)
{
    if (options->output_path)
        return text_of("%s", options->output_path);
    return text_of("%s.token", options->operands.items[0]);
}

static int run_token(struct cli *cli)
{
    struct token token;
    struct small_file file = {
        .path = token_path(&cli->options), .text = token.text, .is_private = true};
    output_begin(&cli->output, "tenants");
    gpupool_error *error = token_make(&token);
    if (!error)
        error = file_set_create(NULL, &file, 1);
    if (!error)
        report_token(cli, file.path, &token);
    free(file.path);
    output_failure(&cli->output, error);
    return output_end(&cli->output);
}

const struct command token_command = {
    .name = "token",
    .summary = "make a tenant's token and print its config section",
    .details = "Example: gpupool token vision --quota 40GiB >> /etc/gpupool/gpupoold.ini",
    .flags = TAKES(ROLE) | TAKES(QUOTA) | TAKES(NO_MAP) | TAKES(OUTPUT),
    .operands = {"TENANT"},
    .check = check_token,
    .needs_no_server = true,
    .run = run_token,
};
