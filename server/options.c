#include "server/options.h"

#include <grp.h>
#include <string.h>
#include <strings.h>

#include "common/flags.h"
#include "common/text.h"
#include "common/units.h"
#include "server/backend/backend.h"

#define MIN_HOST_MEMORY_BYTES (2 * MIB)
/* The pool takes 32 times as many addresses, and a process has 128 TiB. */
#define MAX_HOST_MEMORY_BYTES (2 * TIB)

static gpupool_error *set_listen(struct options *options, const char *value)
{
    if (options->listen_count == MAX_LISTEN_ADDRESSES)
        return error_new(STATUS_INVALID_ARGUMENT, "at most %d addresses", MAX_LISTEN_ADDRESSES);
    TRY(address_parse(value, &options->listen[options->listen_count]));
    options->listen_count++;
    return NULL;
}

static gpupool_error *set_socket_group(struct options *options, const char *value)
{
    const struct group *group = getgrnam(value);
    uint64_t number;
    if (group)
        options->socket_group = group->gr_gid;
    else if (parse_u64(value, &number) && number < NO_GROUP)
        options->socket_group = (gid_t)number;
    else
        return error_new(STATUS_INVALID_ARGUMENT, "there is no group \"%s\"", value);
    return NULL;
}

static gpupool_error *set_backend(struct options *options, const char *value)
{
    static const char *const names[] = {"auto", "cuda", "host"};
    for (size_t i = 0; i < COUNT_OF(names); i++) {
        if (strcasecmp(value, names[i]) == 0) {
            options->backend = (enum backend_choice)i;
            return NULL;
        }
    }
    return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not auto, cuda or host", value);
}

static gpupool_error *set_host_memory(struct options *options, const char *value)
{
    TRY(parse_size(value, &options->host_memory_bytes));
    if (options->host_memory_bytes < MIN_HOST_MEMORY_BYTES ||
        options->host_memory_bytes > MAX_HOST_MEMORY_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "%s is not from %s to %s",
                         format_size(options->host_memory_bytes).text,
                         format_size(MIN_HOST_MEMORY_BYTES).text,
                         format_size(MAX_HOST_MEMORY_BYTES).text);
    return NULL;
}

static gpupool_error *set_headroom(struct options *options, const char *value)
{
    return parse_size(value, &options->headroom_bytes);
}

static gpupool_error *set_budget(uint64_t *budget, const char *value)
{
    TRY(parse_size(value, budget));
    if (*budget > MAX_HOST_MEMORY_BYTES || (*budget && *budget < MIN_HOST_MEMORY_BYTES))
        return error_new(STATUS_INVALID_ARGUMENT, "%s is not 0, or from %s to %s",
                         format_size(*budget).text, format_size(MIN_HOST_MEMORY_BYTES).text,
                         format_size(MAX_HOST_MEMORY_BYTES).text);
    return NULL;
}

static gpupool_error *set_pinned(struct options *options, const char *value)
{
    return set_budget(&options->heap_bytes[HEAP_PINNED], value);
}

static gpupool_error *set_write_combined(struct options *options, const char *value)
{
    return set_budget(&options->heap_bytes[HEAP_WRITE_COMBINED], value);
}

static gpupool_error *set_managed(struct options *options, const char *value)
{
    return set_budget(&options->heap_bytes[HEAP_MANAGED], value);
}

static gpupool_error *set_metrics(struct options *options, const char *value)
{
    TRY(address_parse(value, &options->metrics));
    if (address_is_unix(&options->metrics) || !strchr(value, ':'))
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not HOST:PORT", value);
    return NULL;
}

static gpupool_error *set_idle_trim(struct options *options, const char *value)
{
    return parse_duration(value, &options->idle_trim);
}

/* A setting takes a value and has a setter, or takes none and is a flag at an offset. */
static const struct setting {
    const char *name, *value_name;
    gpupool_error *(*set)(struct options *options, const char *value);
    size_t flag_offset;
    const char *help;
} settings[] = {
    {"listen", "ADDR", set_listen, 0,
     "unix:PATH or HOST:PORT; repeatable. Default: gpupool/gpupool.sock\n"
     "under /run for root, else under $XDG_RUNTIME_DIR or in /tmp"},
    {"socket-group", "GROUP", set_socket_group, 0, "who else may open the unix sockets"},
    {"insecure", NULL, NULL, offsetof(struct options, insecure),
     "allow a listener beyond loopback, open to all who can reach it"},
    {"backend", "auto|cuda|host", set_backend, 0,
     "auto serves the GPUs if there are any, else host memory"},
    {"host-memory", "SIZE", set_host_memory, 0,
     "the host device's size. Default: half of RAM or of the cgroup's limit"},
    {"headroom", "SIZE", set_headroom, 0,
     "memory that the pool leaves free on a GPU. Default: 1GiB"},
    {"pinned-memory", "SIZE", set_pinned, 0,
     "each GPU's budget of pinned host memory. Default: 1GiB"},
    {"write-combined-memory", "SIZE", set_write_combined, 0,
     "each GPU's budget of write-combined host memory. Default: 1GiB"},
    {"managed-memory", "SIZE", set_managed, 0,
     "each GPU's budget of managed memory. Default: 1GiB"},
    {"metrics", "HOST:PORT", set_metrics, 0,
     "serve Prometheus /metrics, /healthz and /readyz over HTTP"},
    {"idle-trim", "DURATION", set_idle_trim, 0,
     "give the driver back cache that is unused for this long. Default: 60s"},
    {"version", NULL, NULL, offsetof(struct options, wants_version), "print the version"},
    {"help", NULL, NULL, offsetof(struct options, wants_help), "print this text"},
};

static gpupool_error *apply(struct options *options, const struct setting *setting,
                            const char *value)
{
    if (!setting->set) {
        *(bool *)((char *)options + setting->flag_offset) = true;
        return NULL;
    }
    char copy[2 * ADDRESS_BYTES];
    text_copy(copy, sizeof copy, value);
    return error_wrap(setting->set(options, text_trim(copy)), "--%s", setting->name);
}

gpupool_error *options_parse(int argc, char **argv, struct options *out)
{
    struct option table[COUNT_OF(settings) + 1] = {{0}};
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        table[i] =
            (struct option){settings[i].name, settings[i].set != NULL, NULL, FIRST_FLAG + (int)i};
    *out = (struct options){
        .socket_group = NO_GROUP,
        .host_memory_bytes = host_backend_default_bytes(),
        .heap_bytes = {[HEAP_PINNED] = GIB, [HEAP_WRITE_COMBINED] = GIB, [HEAP_MANAGED] = GIB},
        .headroom_bytes = GIB,
        .idle_trim = MINUTE,
    };

    for (int found = 0; found >= 0;) {
        TRY(flags_next(argc, argv, table, &found));
        if (found >= 0)
            TRY(apply(out, &settings[found], optarg));
    }
    if (optind < argc)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", argv[optind]);
    if (out->listen_count == 0 && !out->wants_help && !out->wants_version)
        return address_default_listener(&out->listen[out->listen_count++]);
    return NULL;
}

void options_print_help(FILE *stream)
{
    (void)fputs("gpupoold serves this machine's GPU memory over gRPC.\n\n"
                "Example: gpupoold --listen unix:/tmp/gpupool.sock --listen 127.0.0.1:7411\n\n",
                stream);
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        (void)fprintf(stream, "  --%s%s%s\n      ", settings[i].name, settings[i].set ? " " : "",
                      settings[i].set ? settings[i].value_name : "");
        for (const char *at = settings[i].help; *at; at++)
            (void)fprintf(stream, *at == '\n' ? "%c      " : "%c", *at);
        (void)fputc('\n', stream);
    }
    (void)fputs(
        "\nSizes are written 4096, 512MiB or 2GB, and durations 500ms, 15s or 1h30m.\n"
        "Exit status: 0 after SIGTERM or SIGINT, 1 if it cannot start, 2 for wrong usage.\n",
        stream);
}
