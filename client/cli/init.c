/* gpupool init and token: what a server that is shared needs. */
#include <stdlib.h>
#include <string.h>
#include <unistd.h>

#include "client/cli/credentials.h"
#include "client/cli/file_set.h"
#include "common/limits.h"
#include "common/text.h"

#define ALPHANUMERIC "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789"

/* gRPC takes 0.0.0.0 for every address of both families, and [::] would need IPv6. */
#define CONFIG \
    "# Paths are relative to this file. gpupoold takes up changes to tenants and\n" \
    "# certificates while it runs.\n" \
    "\n" \
    "[server]\n" \
    "listen = 0.0.0.0:%d\n" \
    "# The usual unix socket, which processes on this host need to map memory.\n" \
    "listen = default\n" \
    "tls_cert = tls.crt\n" \
    "tls_key = tls.key\n" \
    "\n" \
    "# To add a tenant: gpupool token NAME >> gpupoold.ini\n" \
    "[tenant admin]\n" \
    "token_sha256 = %s\n" \
    "role = admin\n"

enum { CA_CERTIFICATE, CA_KEY, CERTIFICATE, KEY, TOKEN, CONFIG_FILE, FILE_COUNT };

static const struct {
    const char *name;
    bool is_private;
    const char *purpose;
} init_files[FILE_COUNT] = {
    {"ca.crt", false, "what clients trust"},
    {"ca.key", true, "signs further certificates; the daemon does not need it"},
    {"tls.crt", false, "the server's certificate"},
    {"tls.key", true, "the server's key"},
    {"admin.token", true, "the secret of the tenant admin"},
    {"gpupoold.ini", false, "the daemon's settings and tenants"},
};

gpupool_error *check_init(struct cli *cli)
{
    struct words given = cli->hosts;
    cli->hosts = (struct words){0};
    for (size_t i = 0; i < given.count; i++)
        for (char *host; (host = text_next_item(&given.items[i]));)
            words_add(&cli->hosts, host);
    free(given.items);
    for (size_t i = 0; i < cli->hosts.count; i++)
        TRY(error_wrap(host_normalize(&cli->hosts.items[i]), "--host"));
    return cli->hosts.count ? NULL : error_new(STATUS_INVALID_ARGUMENT, "--host: it is empty");
}

/* So that the line can be pasted into a shell, in any folder. */
static void print_line_with_path(const char *start, const char *path)
{
    char *full = realpath(path, NULL), *word = or_exit(text_escape(full ? full : path));
    const char *quote = word[strspn(word, ALPHANUMERIC "/._-")] ? "'" : "";
    printf("  %s%s", start, quote);
    for (const char *at = word; *at; at++)
        (void)(*at == '\'' ? fputs("'\\''", stdout) : putchar(*at));
    puts(quote);
    free(word);
    free(full);
}

static void print_next_steps(const struct small_file *files, const char *host)
{
    bool is_ipv6 = strchr(host, ':'), is_wildcard = *host == '*';
    puts("Wrote:");
    for (size_t i = 0; i < FILE_COUNT; i++)
        printf("  %-14s%s\n", init_files[i].name, init_files[i].purpose);
    printf("The certificates are good for %d years.\n\nStart the daemon:\n", CERTIFICATE_YEARS);
    print_line_with_path("gpupoold --config ", files[CONFIG_FILE].path);
    puts("\nConnect, from any machine that has ca.crt and admin.token:");
    printf("  export GPUPOOL_SERVERS=%s%s%s:%d\n",
           is_ipv6       ? "["
           : is_wildcard ? "NAME"
                         : "",
           host + is_wildcard, is_ipv6 ? "]" : "", DEFAULT_PORT);
    print_line_with_path("export GPUPOOL_TLS_CA=", files[CA_CERTIFICATE].path);
    print_line_with_path("export GPUPOOL_TOKEN_FILE=", files[TOKEN].path);
    puts("  gpupool devices");
}

static void report_files(struct cli *cli, const struct small_file *files)
{
    if (!cli->json) {
        cli->item_count = FILE_COUNT;
        print_next_steps(files, cli->hosts.items[0]);
        return;
    }
    for (size_t i = 0; i < FILE_COUNT; i++) {
        json_t *item = or_exit(json_object());
        set_text(item, "path", files[i].path);
        set_flag(item, "private", files[i].is_private);
        output_json(cli, item);
    }
}

static gpupool_error *write_folder(struct cli *cli, const struct certificates *made,
                                   const struct token *token)
{
    const char *folder = cli->operands.items[0];
    const char *slash = folder[strlen(folder) - 1] == '/' ? "" : "/";
    char *config = text_of(CONFIG, DEFAULT_PORT, token->sha256);
    const char *texts[] = {made->ca,         made->ca_key, made->server,
                           made->server_key, token->text,  config};
    struct small_file files[FILE_COUNT];
    for (size_t i = 0; i < FILE_COUNT; i++)
        files[i] = (struct small_file){text_of("%s%s%s", folder, slash, init_files[i].name),
                                       texts[i], init_files[i].is_private};
    gpupool_error *error = file_set_create(folder, files, FILE_COUNT);
    if (!error)
        report_files(cli, files);
    for (size_t i = 0; i < FILE_COUNT; i++)
        free(files[i].path);
    free(config);
    return error;
}

void run_init(struct cli *cli)
{
    struct certificates certificates = {0};
    struct token token;
    output_begin(cli, "files");
    gpupool_error *error = certificates_make(&cli->hosts, &certificates);
    if (!error)
        error = token_make(&token);
    if (!error)
        error = write_folder(cli, &certificates, &token);
    certificates_free(&certificates);
    output_failure(cli, error);
}

gpupool_error *check_token(struct cli *cli)
{
    const char *tenant = cli->operands.items[0];
    size_t length = strspn(tenant, ALPHANUMERIC "._-");
    if (tenant[length] || length > MAX_TENANT_NAME_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "\"%s\" is not a tenant's name: use up to %d letters, digits, dots, "
                         "dashes and underscores",
                         tenant, MAX_TENANT_NAME_BYTES);
    if (cli->output_path && strcmp(cli->output_path, "-") == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "--output: stdout is for the config section");
    if (!cli->role)
        cli->role = "user";
    return NULL;
}

/* It starts with a line end, since the file that it is added to may lack its last. */
static void print_section(const struct cli *cli, const struct token *token)
{
    printf("\n[tenant %s]\ntoken_sha256 = %s\nrole = %s\n", cli->operands.items[0], token->sha256,
           cli->role);
    if (cli->quota_bytes != GPUPOOL_UNLIMITED) {
        struct formatted brief = format_size(cli->quota_bytes);
        uint64_t rounded = 0;
        error_free(parse_size(brief.text, &rounded));
        if (rounded == cli->quota_bytes)
            printf("quota = %s\n", brief.text);
        else
            printf("quota = %" PRIu64 "\n", cli->quota_bytes);
    }
    if (cli->may_not_map)
        puts("map = false");
}

static void report_token(struct cli *cli, const char *path, const struct token *token)
{
    if (!cli->json) {
        cli->item_count++;
        output_warning(path, "written; give it to the tenant, and add its section to the config");
        print_section(cli, token);
        return;
    }
    json_t *item = or_exit(json_object());
    set_text(item, "tenant", cli->operands.items[0]);
    set_text(item, "token_file", path);
    set_text(item, "token_sha256", token->sha256);
    set_text(item, "role", cli->role);
    set_limit(item, "quota_bytes", cli->quota_bytes);
    set_flag(item, "map", !cli->may_not_map);
    output_json(cli, item);
}

void run_token(struct cli *cli)
{
    struct token token;
    struct small_file file = {cli->output_path ? text_of("%s", cli->output_path)
                                               : text_of("%s.token", cli->operands.items[0]),
                              token.text, true};
    output_begin(cli, "tenants");
    gpupool_error *error = token_make(&token);
    if (!error)
        error = file_set_create(NULL, &file, 1);
    if (!error)
        report_token(cli, file.path, &token);
    free(file.path);
    output_failure(cli, error);
}
