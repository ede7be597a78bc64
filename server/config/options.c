#include "server/config/options.h"

#include <grp.h>
#include <string.h>
#include <strings.h>
#include <unistd.h>

#include "common/flags.h"
#include "common/text.h"
#include "common/units.h"
#include "server/backend/backend.h"
#include "server/base/field_checks.h"

#define MIN_HOST_MEMORY_BYTES (2 * MIB)
/* The pool takes 32 times as many addresses, and a process has 128 TiB. */
#define MAX_HOST_MEMORY_BYTES (2 * TIB)

static gpupool_error *set_listen(struct options *options, const char *value)
{
    if (options->listen_count == MAX_LISTEN_ADDRESSES)
        return error_new(STATUS_INVALID_ARGUMENT, "at most %d addresses", MAX_LISTEN_ADDRESSES);
    struct address *address = &options->listen[options->listen_count];
    if (strcasecmp(value, "default") == 0)
        TRY(address_default_listener(address));
    else
        TRY(address_parse(value, address));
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

static gpupool_error *set_simulate(struct options *options, const char *value)
{
    TRY(gpu_models_check(value));
    char *list = options->simulate;
    size_t length = strlen(list), room = sizeof options->simulate - length;
    if ((size_t)snprintf(list + length, room, "%s%s", length ? "," : "", value) >= room)
        return error_new(STATUS_INVALID_ARGUMENT, "the list is too long");
    return gpu_models_check(list);
}

static gpupool_error *set_generate(struct options *options, const char *value)
{
    return manual_format_parse(value, &options->generated);
}

static gpupool_error *set_size(uint64_t *size, const char *value)
{
    TRY(parse_size(value, size));
    if (*size < MIN_HOST_MEMORY_BYTES || *size > MAX_HOST_MEMORY_BYTES)
        return error_new(STATUS_INVALID_ARGUMENT, "%s is not from %s to %s",
                         format_size(*size).text, format_size(MIN_HOST_MEMORY_BYTES).text,
                         format_size(MAX_HOST_MEMORY_BYTES).text);
    return NULL;
}

static gpupool_error *set_host_memory(struct options *options, const char *value)
{
    return set_size(&options->host_memory_bytes, value);
}

static gpupool_error *set_device_memory(struct options *options, const char *value)
{
    return set_size(&options->heap_bytes[HEAP_DEVICE], value);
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

static gpupool_error *set_cache(struct options *options, const char *value)
{
    return set_budget(&options->cache_bytes, value);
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

static gpupool_error *set_node_name(struct options *options, const char *value)
{
    TRY(check_text("it", value, sizeof options->node_name - 1));
    text_copy(options->node_name, sizeof options->node_name, value);
    if (!*value)
        return error_new(STATUS_INVALID_ARGUMENT, "it is empty");
    return NULL;
}

static gpupool_error *set_idle_trim(struct options *options, const char *value)
{
    return parse_duration(value, &options->idle_trim);
}

static gpupool_error *set_drain_timeout(struct options *options, const char *value)
{
    return parse_duration(value, &options->drain_timeout);
}

static gpupool_error *set_log_format(struct options *options, const char *value)
{
    return log_format_parse(value, &options->log_format);
}

static gpupool_error *set_vault(struct options *options, const char *value)
{
    return address_parse_unix(value, &options->vault);
}

enum trait {
    IS_SWITCH = 1, /* It takes no value on the command line, and yes or no in the file. */
    IS_PATH = 2,
    IS_REPEATABLE = 4,
    IS_RELOADED = 8, /* A change takes effect without a restart. */
    IS_ONLY_A_FLAG = 16,
};

#define FIELD(member) offsetof(struct options, member), sizeof((struct options *)0)->member

/* A setting that is neither a switch nor a path has a setter. */
static const struct setting {
    const char *name, *value_name;
    gpupool_error *(*set)(struct options *options, const char *value);
    size_t offset, size;
    unsigned traits;
    const char *help;
} settings[] = {
    {"config", "FILE", NULL, FIELD(config), IS_PATH | IS_ONLY_A_FLAG,
     "an INI file of tenants, and of these flags as keys of [server]; flags win.\n"
     "It and the TLS files are read again when they change, and on SIGHUP"},
    {"check-config", NULL, NULL, FIELD(wants_check), IS_SWITCH | IS_ONLY_A_FLAG,
     "check the flags, the config file and the TLS files, and exit"},
    {"listen", "ADDR", set_listen, FIELD(listen), IS_REPEATABLE,
     "unix:PATH, HOST:PORT or default; repeatable. Default: gpupool/gpupool.sock\n"
     "under /run for root, else under $XDG_RUNTIME_DIR or in /tmp"},
    {"socket-group", "GROUP", set_socket_group, FIELD(socket_group), 0,
     "who else may open the unix sockets"},
    {"tls-cert", "FILE", NULL, FIELD(tls_cert), IS_PATH | IS_RELOADED,
     "the certificate chain (PEM) of the TCP listeners, which then speak TLS"},
    {"tls-key", "FILE", NULL, FIELD(tls_key), IS_PATH | IS_RELOADED, "its private key (PEM)"},
    {"tls-client-ca", "FILE", NULL, FIELD(tls_client_ca), IS_PATH | IS_RELOADED,
     "the CAs (PEM) whose client certificates are believed"},
    {"insecure", NULL, NULL, FIELD(insecure), IS_SWITCH,
     "allow a listener beyond loopback without TLS or without tenants"},
    {"backend", "auto|cuda|host", set_backend, FIELD(backend), 0,
     "auto serves the GPUs if there are any, else host memory"},
    {"simulate", "GPUS", set_simulate, FIELD(simulate), IS_REPEATABLE,
     "serve simulated GPUs in place of real ones, such as h100,h100,t4:4GiB.\n"
     "The models are h100, a100, t4, gtx1650 and mig; repeatable"},
    {"host-memory", "SIZE", set_host_memory, FIELD(host_memory_bytes), 0,
     "the host device's size. Default: half of RAM or of the cgroup's limit"},
    {"device-memory", "SIZE", set_device_memory, FIELD(heap_bytes[HEAP_DEVICE]), 0,
     "the most of each GPU that is allocated, cached or reserved. Default: all"},
    {"headroom", "SIZE", set_headroom, FIELD(headroom_bytes), 0,
     "memory that the pool leaves free on a GPU. Default: 1GiB"},
    {"pinned-memory", "SIZE", set_pinned, FIELD(heap_bytes[HEAP_PINNED]), 0,
     "each GPU's budget of pinned host memory. Default: 1GiB"},
    {"write-combined-memory", "SIZE", set_write_combined, FIELD(heap_bytes[HEAP_WRITE_COMBINED]), 0,
     "each GPU's budget of write-combined host memory. Default: 1GiB"},
    {"managed-memory", "SIZE", set_managed, FIELD(heap_bytes[HEAP_MANAGED]), 0,
     "each GPU's budget of managed memory. Default: 1GiB"},
    {"cache-memory", "SIZE", set_cache, FIELD(cache_bytes), 0,
     "the most of each device's spare memory that the cache takes; 0 turns it off.\n"
     "Default: all"},
    {"node-name", "NAME", set_node_name, FIELD(node_name), 0,
     "what clients are told that this machine is called. Default: its host name"},
    {"metrics", "HOST:PORT", set_metrics, FIELD(metrics), 0,
     "serve Prometheus /metrics, /healthz and /readyz over HTTP"},
    {"idle-trim", "DURATION", set_idle_trim, FIELD(idle_trim), 0,
     "give the driver back cache that is unused for this long. Default: 60s"},
    {"vault", "unix:PATH", set_vault, FIELD(vault), 0,
     "the gpupool-vault that keeps all leases and memory across a restart"},
    {"require-keeping", NULL, NULL, FIELD(requires_keeping), IS_SWITCH,
     "refuse to start with a device that no vault could keep"},
    {"discard-state", NULL, NULL, FIELD(discards_state), IS_SWITCH | IS_ONLY_A_FLAG,
     "start empty, and free whatever the vault holds"},
    {"drain-timeout", "DURATION", set_drain_timeout, FIELD(drain_timeout), IS_RELOADED,
     "after SIGTERM, serve what clients hold for up to this long, unless a vault\n"
     "holds it all. Default: 0"},
    {"log-format", "text|json", set_log_format, FIELD(log_format), 0, "Default: text"},
    {"generate", MANUAL_FORMATS, set_generate, FIELD(generated), IS_ONLY_A_FLAG, GENERATE_HELP},
    {"version", NULL, NULL, FIELD(wants_version), IS_SWITCH | IS_ONLY_A_FLAG, "print the version"},
    {"help", NULL, NULL, FIELD(wants_help), IS_SWITCH | IS_ONLY_A_FLAG, "print this text"},
};

static uint32_t bit_of(const struct setting *setting)
{
    _Static_assert(COUNT_OF(settings) <= 32, "widen the sets of settings");
    return UINT32_C(1) << (setting - settings);
}

static gpupool_error *join_path(char out[PATH_MAX], const char *folder, const char *path)
{
    if (!*path)
        return error_new(STATUS_INVALID_ARGUMENT, "the path is empty");
    if (snprintf(out, PATH_MAX, "%s%s", *path == '/' ? "" : folder, path) >= PATH_MAX)
        return error_new(STATUS_INVALID_ARGUMENT, "the path is too long");
    return NULL;
}

/* Makes a relative socket path start at `folder`. */
static gpupool_error *anchor_socket(struct address *address, const char *folder)
{
    char path[PATH_MAX], text[PATH_MAX + sizeof "unix:"];
    if (!address_is_unix(address))
        return NULL;
    TRY(join_path(path, folder, address->path));
    (void)snprintf(text, sizeof text, "unix:%s", path);
    return address_parse(text, address);
}

/* `folder` is what a relative path starts from: empty, or with a slash at its end. */
static gpupool_error *apply(struct options *options, const struct setting *setting,
                            const char *value, const char *folder)
{
    char *field = (char *)options + setting->offset;
    if (setting->traits & IS_SWITCH)
        return ini_parse_switch(value, (bool *)field);
    if (setting->traits & IS_PATH)
        return join_path(field, folder, value);
    char copy[2 * ADDRESS_BYTES];
    if (strlen(value) >= sizeof copy)
        return error_new(STATUS_INVALID_ARGUMENT, "it has %zu bytes, which is too long",
                         strlen(value));
    text_copy(copy, sizeof copy, value);
    TRY(setting->set(options, text_trim(copy)));
    if (setting->set == set_listen)
        return anchor_socket(&options->listen[options->listen_count - 1], folder);
    if (setting->set == set_vault)
        return anchor_socket(&options->vault, folder);
    return NULL;
}

gpupool_error *options_parse(int argc, char **argv, struct options *out)
{
    struct option table[COUNT_OF(settings) + 1] = {{0}};
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        int argument = settings[i].traits & IS_SWITCH ? no_argument : required_argument;
        table[i] = (struct option){settings[i].name, argument, NULL, FIRST_FLAG + (int)i};
    }
    *out = (struct options){
        .socket_group = NO_GROUP,
        .host_memory_bytes = host_backend_default_bytes(),
        .heap_bytes = {[HEAP_PINNED] = GIB, [HEAP_WRITE_COMBINED] = GIB, [HEAP_MANAGED] = GIB},
        .headroom_bytes = GIB,
        .cache_bytes = UINT64_MAX,
        .idle_trim = MINUTE,
    };
    (void)gethostname(out->node_name, sizeof out->node_name - 1);

    for (;;) {
        int found;
        TRY(flags_next(argc, argv, table, &found));
        if (found < 0)
            break;
        const struct setting *setting = &settings[found];
        TRY(error_wrap(apply(out, setting, optarg ? optarg : "yes", ""), "--%s", setting->name));
        out->from_flags |= bit_of(setting);
    }
    if (optind < argc)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", argv[optind]);
    return NULL;
}

static const struct setting *find_setting(const struct ini_entry *entry)
{
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        if (ini_key_is(entry, settings[i].name))
            return &settings[i];
    return NULL;
}

gpupool_error *options_set_key(struct options *options, const struct ini_entry *entry,
                               const char *folder)
{
    const struct setting *setting = find_setting(entry);
    if (!setting)
        return ini_unknown_key(entry, "[server] takes the flags of gpupoold --help");
    if (setting->traits & IS_ONLY_A_FLAG)
        return error_new(STATUS_INVALID_ARGUMENT, "%s is only for the command line", entry->key);
    if (options->from_file & bit_of(setting) && !(setting->traits & IS_REPEATABLE))
        return error_new(STATUS_INVALID_ARGUMENT, "%s is given twice", entry->key);
    options->from_file |= bit_of(setting);

    /* A key that a flag overrides is checked all the same, unless it depends on the machine. */
    bool is_overridden = options->from_flags & bit_of(setting);
    if (is_overridden && setting->set == set_listen && strcasecmp(entry->value, "default") == 0)
        return NULL;
    struct options discarded = {0};
    struct options *target = is_overridden ? &discarded : options;
    return error_wrap(apply(target, setting, entry->value, folder), "%s", entry->key);
}

gpupool_error *options_finish(struct options *options)
{
    bool has_cert = options->tls_cert[0] != '\0', has_key = options->tls_key[0] != '\0';
    if (has_cert != has_key)
        return error_new(STATUS_INVALID_ARGUMENT, "--tls-cert and --tls-key need each other");
    if (options->tls_client_ca[0] && !has_cert)
        return error_new(STATUS_INVALID_ARGUMENT, "--tls-client-ca needs --tls-cert and --tls-key");
    if (options->requires_keeping && !options->vault.text[0])
        return error_new(STATUS_INVALID_ARGUMENT, "--require-keeping needs --vault");
    if (options->discards_state && !options->vault.text[0])
        return error_new(STATUS_INVALID_ARGUMENT, "--discard-state needs --vault");
    if (options->simulate[0] && options->backend == BACKEND_HOST)
        return error_new(STATUS_INVALID_ARGUMENT, "--simulate does not go with --backend host");
    if (options->listen_count > 0)
        return NULL;
    options->listen_count = 1;
    return address_default_listener(&options->listen[0]);
}

static bool needs_restart(const struct setting *setting, const struct options *running,
                          const struct options *wanted)
{
    const char *old = (const char *)running + setting->offset;
    const char *new = (const char *)wanted + setting->offset;
    /* A file can be swapped for another, but a listener stays of the kind that it is. */
    if (setting->traits & IS_PATH)
        return (*old == '\0') != (*new == '\0');
    return !(setting->traits & IS_RELOADED) && memcmp(old, new, setting->size) != 0;
}

void options_name_restarts(const struct options *running, const struct options *wanted, char *out,
                           size_t size)
{
    *out = '\0';
    for (size_t i = 0; i < COUNT_OF(settings); i++) {
        size_t length = strlen(out);
        if (needs_restart(&settings[i], running, wanted))
            (void)snprintf(out + length, size - length, "%s%s", length ? ", " : "",
                           settings[i].name);
    }
    for (char *at = out; *at; at++)
        if (*at == '-')
            *at = '_';
}

const struct manual *options_manual(void)
{
    static struct manual_flag flags[COUNT_OF(settings) + 1];
    static const struct manual manual = {
        .name = "gpupoold",
        .summary = "serves this machine's GPU memory over gRPC",
        .usage = "[FLAGS]",
        .details =
            "Examples:\n"
            "  gpupoold\n"
            "      for this user alone, on a unix socket that clients find by themselves\n"
            "  gpupoold --simulate h100,h100,t4\n"
            "      the same on a machine without GPUs\n"
            "  gpupool init pool --host gpu-1.example.com && gpupoold --config pool/gpupoold.ini\n"
            "      for other users and machines, with TLS and tokens",
        .flags = flags,
        .notes = "Sizes are written 4096, 512MiB or 2GB, and durations 500ms, 15s or 1h30m.",
        .exit_statuses = "0 after SIGTERM or SIGINT, 1 if it cannot start, 2 for wrong usage,\n"
                         "a bad config, or a state in the vault that it cannot restore.",
    };
    for (size_t i = 0; i < COUNT_OF(settings); i++)
        flags[i] =
            (struct manual_flag){settings[i].name, settings[i].value_name, settings[i].help, NULL};
    return &manual;
}
