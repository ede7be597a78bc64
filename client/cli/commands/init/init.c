/* gpupool init: writes a folder with all that a shared server needs: certificates, the token of
 * an admin, and a config. */
#include <stdlib.h>
#include <string.h>

#include "client/cli/commands/init/certificates.h"
#include "client/cli/commands/init/hosts.h"
#include "client/cli/support/command.h"
#include "client/cli/support/file_set.h"
#include "client/cli/support/json.h"
#include "client/cli/support/new_token.h"
#include "client/cli/support/strings.h"
#include "common/limits.h"
#include "common/text.h"

/* The characters that a shell takes as they are. */
#define PLAIN_CHARACTERS "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789/._-"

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

/* The path is absolute and quoted, so that the line can be pasted into a shell in any folder. */
static void print_line_with_path(const char *start, const char *path)
{
    char *full = realpath(path, NULL), *word = or_exit(text_escape(text_or(full, path)));
    bool is_plain = word[strspn(word, PLAIN_CHARACTERS)] == '\0';
    const char *quote = is_plain ? "" : "'";
    printf("  %s%s", start, quote);
    for (const char *at = word; *at; at++) {
        if (*at == '\'')
            (void)fputs("'\\''", stdout);
        else
            putchar(*at);
    }
    puts(quote);
    free(word);
    free(full);
}

static void print_servers_line(const char *host)
{
    if (strchr(host, ':'))
        printf("  export GPUPOOL_SERVERS=[%s]:%d\n", host, DEFAULT_PORT);
    else if (*host == '*')
        printf("  export GPUPOOL_SERVERS=NAME%s:%d\n", host + strlen("*"), DEFAULT_PORT);
    else
        printf("  export GPUPOOL_SERVERS=%s:%d\n", host, DEFAULT_PORT);
}

static void print_next_steps(const struct small_file *files, const char *host)
{
    puts("Wrote:");
    for (size_t i = 0; i < FILE_COUNT; i++)
        printf("  %-14s%s\n", init_files[i].name, init_files[i].purpose);
    printf("The certificates are good for %d years.\n\nStart the daemon:\n", CERTIFICATE_YEARS);
    print_line_with_path("gpupoold --config ", files[CONFIG_FILE].path);
    puts("\nConnect, from any machine that has ca.crt and admin.token:");
    print_servers_line(host);
    print_line_with_path("export GPUPOOL_TLS_CA=", files[CA_CERTIFICATE].path);
    print_line_with_path("export GPUPOOL_TOKEN_FILE=", files[TOKEN].path);
    puts("  gpupool devices");
}

static void report_files(struct cli *cli, const struct small_file *files)
{
    if (!cli->output.is_json) {
        output_count_item(&cli->output);
        print_next_steps(files, cli->options.hosts.items[0]);
        return;
    }
    for (size_t i = 0; i < FILE_COUNT; i++) {
        json_t *item = new_object();
        set_text(item, "path", files[i].path);
        set_flag(item, "private", files[i].is_private);
        output_json(&cli->output, item);
    }
}

static gpupool_error *write_folder(struct cli *cli, const struct certificates *made,
                                   const struct token *token)
{
    const char *folder = cli->options.operands.items[0];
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

static gpupool_error *check_init(struct options *options)
{
    return error_wrap(hosts_normalize(&options->hosts), "--host");
}

static int run_init(struct cli *cli)
{
    struct certificates certificates = {0};
    struct token token;
    output_begin(&cli->output, "files");
    gpupool_error *error = certificates_make(&cli->options.hosts, &certificates);
    if (!error)
        error = token_make(&token);
    if (!error)
        error = write_folder(cli, &certificates, &token);
    certificates_free(&certificates);
    output_failure(&cli->output, error);
    return output_end(&cli->output);
}

const struct command init_command = {
    .name = "init",
    .summary = "write certificates, an admin token and a config",
    .details = "Example: gpupool init /etc/gpupool --host gpu-1.example.com 10.0.0.7\n\n"
               "It overwrites nothing.",
    .needed_flags = TAKES(HOST),
    .operands = {"DIR"},
    .completion = "FOLDER",
    .check = check_init,
    .needs_no_server = true,
    .run = run_init,
};
