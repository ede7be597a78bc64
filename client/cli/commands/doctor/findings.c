#include "client/cli/commands/doctor/findings.h"

#include <stdlib.h>
#include <string.h>

#include "client/cli/support/json.h"
#include "client/cli/support/strings.h"
#include "common/base.h"
#include "common/text.h"

enum { RESULT_WIDTH = 8, CHECK_WIDTH = 13, TEXT_COLUMN = 2 + RESULT_WIDTH + CHECK_WIDTH };
enum { LINE_WIDTH = 80 };

static const char *const result_names[RESULT_KINDS] = {"ok", "skipped", "warning", "failed"};

/* A warning is what an operator may well have meant, or what passes by itself. */
static const struct advice {
    enum status status;
    enum result result;
    const char *remedy;
} advices[] = {
    {STATUS_UNAVAILABLE, RESULT_FAILED,
     "Start gpupoold, or give its address in GPUPOOL_SERVERS. For a unix socket, this user needs "
     "access to the socket and its folder."},
    {STATUS_DEADLINE_EXCEEDED, RESULT_FAILED,
     "See whether gpupoold is stopped or overloaded, or a firewall drops the packets. On a slow "
     "link, raise GPUPOOL_TIMEOUT."},
    {STATUS_PROTOCOL_ERROR, RESULT_FAILED,
     "Use an address that gpupoold's log gives after \"listening on\", or a proxy that passes "
     "gRPC."},
    {STATUS_TLS_FAILED, RESULT_FAILED,
     "Set GPUPOOL_TLS_CA to the CA that signed the server's certificate. If the server wants one "
     "of you too, set GPUPOOL_TLS_CERT and GPUPOOL_TLS_KEY."},
    {STATUS_UNAUTHENTICATED, RESULT_FAILED,
     "Have the server's admin make a token with gpupool token, and set GPUPOOL_TOKEN_FILE to it."},
    {STATUS_INVALID_ARGUMENT, RESULT_FAILED, "Correct or unset the setting that this is about."},
    {STATUS_LEASE_LOST, RESULT_FAILED,
     "If GPUPOOL_LEASES is left over from a run that has ended, unset it. Otherwise gpupool events "
     "says what ended the lease."},
    {STATUS_DEVICE_FAILED, RESULT_FAILED,
     "On the server's host, read gpupoold's log and nvidia-smi, put right what they name, and "
     "restart gpupoold."},
    {STATUS_NOT_MAPPABLE, RESULT_FAILED,
     "Connect through the server's unix socket. A container needs the socket's whole folder, its "
     "group and the same GPU."},
    {STATUS_OUT_OF_HOST_MEMORY, RESULT_FAILED, "Free some host memory, or raise ulimit -v."},
    {STATUS_UNSUPPORTED, RESULT_FAILED, "Install the same release on the client and the server."},
    {STATUS_PERMISSION_DENIED, RESULT_WARNING,
     "If you need this, ask the server's admin to change your tenant's section of the config."},
    {STATUS_OUT_OF_MEMORY, RESULT_WARNING,
     "Try again once there is room; gpupool top shows who holds the memory."},
    {STATUS_QUOTA_EXCEEDED, RESULT_WARNING,
     "Release something that gpupool leases or gpupool names lists, or ask for a higher quota."},
    {STATUS_LIMIT_EXCEEDED, RESULT_WARNING, "Raise that limit, or end what has used it up."},
    {STATUS_SHUTTING_DOWN, RESULT_WARNING, "Try again once the server has restarted."},
};

void begin_subject(struct findings *findings, const char *server, const char *device, char *heading)
{
    findings->server = server;
    findings->device = device;
    if (!findings->output->is_json) {
        text_print_safely(stdout, heading);
        putchar('\n');
    }
    free(heading);
}

/* Prints from TEXT_COLUMN, where the cursor is. A word that is too long, such as a path, is not
 * broken. */
static void print_wrapped(const char *prefix, const char *text)
{
    char *whole = text_of("%s%s", prefix, text), *safe = or_exit(text_escape(whole)), *rest = safe;
    size_t column = TEXT_COLUMN;
    while (rest) {
        const char *word = strsep(&rest, " ");
        if (column > TEXT_COLUMN && column + 1 + strlen(word) > LINE_WIDTH) {
            printf("\n%*s", TEXT_COLUMN, "");
            column = TEXT_COLUMN;
        }
        if (column > TEXT_COLUMN)
            column += (size_t)printf(" ");
        column += (size_t)printf("%s", word);
    }
    putchar('\n');
    free(safe);
    free(whole);
}

static void print_finding(const char *check, enum result result, const char *message,
                          const char *remedy)
{
    printf("  %-*s%-*s", RESULT_WIDTH, result_names[result], CHECK_WIDTH, check);
    print_wrapped("", message);
    if (remedy) {
        printf("%*s", TEXT_COLUMN, "");
        print_wrapped("Remedy: ", remedy);
    }
    /* If the next check hangs, the last line says where. */
    (void)fflush(stdout);
}

void add_finding(struct findings *findings, const char *check, enum result result,
                 const char *remedy, const char *format, ...)
{
    INVARIANT(remedy || result == RESULT_OK || result == RESULT_SKIPPED);
    va_list arguments;
    va_start(arguments, format);
    char *message = text_of_va(format, arguments);
    va_end(arguments);

    findings->counts[result]++;
    if (result == RESULT_FAILED)
        findings->output->has_failed = true;
    if (findings->output->is_json) {
        json_t *item = output_item(findings->server);
        set_text(item, "device", findings->device);
        set_text(item, "transport", findings->transport);
        set_text(item, "check", check);
        set_text(item, "result", result_names[result]);
        set_text(item, "message", message);
        set_text(item, "remedy", text_or(remedy, ""));
        output_json(findings->output, item);
    } else {
        output_count_item(findings->output);
        print_finding(check, result, message, remedy);
    }
    free(message);
}

/* The output goes into bug reports, and labels can hold anything. A refusal ends with the labels of
 * the biggest holders, and an error about one of these variables quotes its value. */
static char *without_labels(const gpupool_error *error)
{
    static const char *const complaints[] = {
        "GPUPOOL_LABELS: it is not a short list of key=value",
        "GPUPOOL_LEASES: it is not a short list of ID@ADDRESS"};
    for (size_t i = 0; i < COUNT_OF(complaints); i++)
        if (strncmp(error->message, complaints[i], strcspn(complaints[i], " ")) == 0)
            return text_of("%s", complaints[i]);
    const char *holders = strstr(error->message, "; lease ");
    if (holders)
        return text_of("%.*s", (int)(holders - error->message), error->message);
    return text_of("%s", error->message);
}

void add_error_finding(struct findings *findings, const char *check, gpupool_error *error)
{
    struct advice advice = {error->status, RESULT_FAILED,
                            "Report this, with gpupoold's log and the output of gpupool doctor "
                            "--json."};
    for (size_t i = 0; i < COUNT_OF(advices); i++)
        if (advices[i].status == error->status)
            advice = advices[i];
    char *message = without_labels(error);
    add_finding(findings, check, advice.result, advice.remedy, "%s", message);
    free(message);
    error_free(error);
}

void print_summary(const struct findings *findings)
{
    const size_t *counts = findings->counts;
    if (findings->output->is_json)
        return;
    const char *plural = counts[RESULT_WARNING] == 1 ? "" : "s";
    printf("%zu ok, %zu skipped, %zu warning%s, %zu failed\n", counts[RESULT_OK],
           counts[RESULT_SKIPPED], counts[RESULT_WARNING], plural, counts[RESULT_FAILED]);
}
