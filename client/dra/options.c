#include "client/dra/options.h"

#include <libgen.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/strings.h"
#include "client/dra/spelling.h"
#include "common/flags.h"
#include "common/limits.h"
#include "common/text.h"

#define ACCOUNT_FOLDER "/var/run/secrets/kubernetes.io/serviceaccount"
/* With the driver's and a device's, it must fit into a slice's name. */
enum { MAX_NODE_NAME_BYTES = 140 };

#define DEFAULT_SERVER "unix:/run/gpupool/gpupool.sock"

/* X is a flag with a default, which the help shows after the text. */
#define FLAGS(X, PLAIN) \
    PLAIN(NODE_NAME, "node-name", "NAME", "this node, as the cluster knows it") \
    X(DRIVER_NAME, "driver-name", "NAME", "its name in the cluster", "gpu.gpupool.io") \
    X(SERVER, "server", "unix:PATH", "the daemon", DEFAULT_SERVER) \
    X(KUBELET_DIR, "kubelet-dir", "FOLDER", "the kubelet's folder", "/var/lib/kubelet") \
    X(CDI_DIR, "cdi-dir", "FOLDER", "where the runtime reads CDI files", "/var/run/cdi") \
    X(SOCKET_GROUP, "socket-group", "GID", "the group of the daemon's socket, which pods join", \
      "7411") \
    X(CLIENT_TIMEOUT, "client-timeout", "TIME", "the pods' GPUPOOL_TIMEOUT", "2m") \
    X(GPU_CDI_KIND, "gpu-cdi-kind", "KIND", "what brings a GPU into a pod, or empty", \
      "nvidia.com/gpu") \
    PLAIN(API_SERVER, "api-server", "URL", "Default: the cluster that it runs in") \
    X(API_TOKEN_FILE, "api-token-file", "FILE", "its token", ACCOUNT_FOLDER "/token") \
    X(API_CA, "api-ca", "FILE", "the cluster's CA", ACCOUNT_FOLDER "/ca.crt") \
    X(INTERVAL, "interval", "TIME", "the pace of its upkeep", "1s") \
    PLAIN(METRICS, "metrics", "HOST:PORT", "serve /metrics, /healthz and /readyz") \
    X(LOG_FORMAT, "log-format", "text|json", "the form of the log", "text") \
    PLAIN(GENERATE, "generate", MANUAL_FORMATS, GENERATE_HELP) \
    PLAIN(VERSION, "version", NULL, "print the version") \
    PLAIN(HELP, "help", NULL, "print this text")

#define FLAG_MEMBER(id, ...) FLAG_##id,
#define FLAG_ROW(id, name, value, help, fallback) {name, value, help ". Default: " fallback, NULL},
#define PLAIN_ROW(id, name, value, help) {name, value, help, NULL},
#define FLAG_DEFAULT(id, name, value, help, fallback) (fallback),
#define NO_DEFAULT(...) NULL,

enum flag { FLAGS(FLAG_MEMBER, FLAG_MEMBER) FLAG_COUNT };
static const struct manual_flag table[FLAG_COUNT + 1] = {FLAGS(FLAG_ROW, PLAIN_ROW)};

const struct manual options_manual = {
    .name = "gpupool-dra",
    .summary = "lets Kubernetes schedule pods by bytes of GPU memory",
    .usage = "--node-name NAME [FLAGS]",
    .details = "It runs beside gpupoold on each node, and takes an admin's token for that daemon\n"
               "from the file GPUPOOL_TOKEN_FILE.",
    .flags = table,
    .exit_statuses = "0 after SIGTERM or SIGINT, 1 if it cannot start, 2 for wrong usage.",
};

static gpupool_error *require(bool is_met, enum flag flag, const char *what)
{
    return is_met ? NULL : error_new(STATUS_INVALID_ARGUMENT, "--%s %s", table[flag].name, what);
}

static gpupool_error *read_names(const char **values, struct options *out)
{
    out->node_name = values[FLAG_NODE_NAME];
    out->driver_name = values[FLAG_DRIVER_NAME];
    out->gpu_cdi_kind = values[FLAG_GPU_CDI_KIND];
    if (!out->node_name)
        return require(false, FLAG_NODE_NAME, "is required");
    TRY(require(is_dns_subdomain(out->node_name) && strlen(out->node_name) <= MAX_NODE_NAME_BYTES,
                FLAG_NODE_NAME, "must be a DNS name in lower case, of at most 140 bytes"));
    /* CDI wants a vendor to start with a letter. */
    TRY(require(
        is_dns_subdomain(out->driver_name) && strlen(out->driver_name) < LABEL_BYTES &&
            *out->driver_name >= 'a',
        FLAG_DRIVER_NAME,
        "must be a DNS name in lower case, of at most 63 bytes, that starts with a letter"));
    char vendor[SUBDOMAIN_BYTES], class[LABEL_BYTES], more;
    int parts =
        sscanf(out->gpu_cdi_kind, "%253[-_.a-zA-Z0-9]/%63[-_.a-zA-Z0-9]%c", vendor, class, &more);
    return require(!*out->gpu_cdi_kind || parts == 2, FLAG_GPU_CDI_KIND,
                   "must be like nvidia.com/gpu, or empty");
}

/* The kubelet and the runtime are told these paths, in UTF-8. */
static gpupool_error *require_full_path(const char *path, enum flag flag)
{
    return require(*path == '/' && text_is_utf8(path), flag, "must be an absolute path in UTF-8");
}

/* Takes the path. */
static gpupool_error *read_socket(char *path, struct address *out)
{
    gpupool_error *error = address_parse_unix(path, out);
    free(path);
    return error_wrap(error, "--kubelet-dir");
}

static gpupool_error *read_paths(const char **values, struct options *out)
{
    const char *kubelet = values[FLAG_KUBELET_DIR], *driver = out->driver_name;
    TRY(error_wrap(address_parse_unix(values[FLAG_SERVER], &out->server), "--server"));
    TRY(require_full_path(out->server.path, FLAG_SERVER));
    TRY(require(strrchr(out->server.path, '/') != out->server.path, FLAG_SERVER,
                "must be in a folder of its own, since pods get that folder"));
    TRY(require_full_path(kubelet, FLAG_KUBELET_DIR));
    TRY(require_full_path(values[FLAG_CDI_DIR], FLAG_CDI_DIR));
    out->server_folder = dirname(text_of("%s", out->server.path));
    out->cdi_folder = values[FLAG_CDI_DIR];
    out->claims_folder = text_of("%s/plugins/%s/claims", kubelet, driver);
    TRY(read_socket(text_of("%s/plugins/%s/dra.sock", kubelet, driver), &out->service_socket));
    return read_socket(text_of("%s/plugins_registry/%s-reg.sock", kubelet, driver),
                       &out->registration_socket);
}

static gpupool_error *read_time(const char **values, enum flag flag, uint64_t most, uint64_t *out)
{
    TRY(error_wrap(parse_duration(values[flag], out), "--%s", table[flag].name));
    if (*out < MILLISECOND || *out > most)
        return error_new(STATUS_INVALID_ARGUMENT, "--%s must be from 1ms to %s", table[flag].name,
                         format_duration(most).text);
    return NULL;
}

static gpupool_error *read_numbers(const char **values, struct options *out)
{
    uint64_t group = 0;
    TRY(require(parse_u64(values[FLAG_SOCKET_GROUP], &group) && group > 0 && group <= INT32_MAX,
                FLAG_SOCKET_GROUP, "must be a group's number, and not root's"));
    out->socket_group = (gid_t)group;
    TRY(read_time(values, FLAG_CLIENT_TIMEOUT, MAX_TIMEOUT, &out->client_timeout));
    /* With a longer one, reports of usage would lapse. */
    return read_time(values, FLAG_INTERVAL, USAGE_REPORT_LIFETIME / 2, &out->interval);
}

static gpupool_error *read_api_server(const char **values, struct options *out)
{
    const char *host = text_from_environment("KUBERNETES_SERVICE_HOST");
    const char *port = text_from_environment("KUBERNETES_SERVICE_PORT");
    out->api_server = values[FLAG_API_SERVER];
    out->api_token_file = values[FLAG_API_TOKEN_FILE];
    out->api_ca = values[FLAG_API_CA];
    if (!out->api_server && host && port)
        out->api_server =
            text_of(strchr(host, ':') ? "https://[%s]:%s" : "https://%s:%s", host, port);
    return require(out->api_server, FLAG_API_SERVER, "is required outside a pod");
}

static gpupool_error *read_metrics(const char *text, struct options *out)
{
    out->has_metrics = text != NULL;
    if (!text)
        return NULL;
    TRY(error_wrap(address_parse(text, &out->metrics), "--metrics"));
    return require(!address_is_unix(&out->metrics), FLAG_METRICS, "must be HOST:PORT");
}

gpupool_error *options_read(int argc, char **argv, struct options *out)
{
    const char *values[FLAG_COUNT] = {FLAGS(FLAG_DEFAULT, NO_DEFAULT)};
    struct option known[FLAG_COUNT + 1];
    flags_fill_table(table, known);
    for (int flag;;) {
        TRY(flags_next(argc, argv, known, &flag));
        if (flag < 0)
            break;
        values[flag] = text_or(optarg, "");
    }
    if (optind < argc)
        return error_new(STATUS_INVALID_ARGUMENT, "unexpected argument \"%s\"", argv[optind]);
    if (values[FLAG_GENERATE])
        TRY(error_wrap(manual_format_parse(values[FLAG_GENERATE], &out->generated), "--generate"));
    out->wants_manual = values[FLAG_HELP] || values[FLAG_GENERATE];
    out->wants_version = values[FLAG_VERSION] != NULL;
    if (out->wants_manual || out->wants_version)
        return NULL;
    TRY(error_wrap(log_format_parse(values[FLAG_LOG_FORMAT], &out->log_format), "--log-format"));
    TRY(read_names(values, out));
    TRY(read_paths(values, out));
    TRY(read_numbers(values, out));
    TRY(read_metrics(values[FLAG_METRICS], out));
    return read_api_server(values, out);
}
