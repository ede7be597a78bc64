#include "client/dra/metrics.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/strings.h"
#include "client/dra/counters.h"
#include "common/service/log.h"

/* Every wait in a survey has a timeout, so only a fault can hold one up for this long. */
#define HUNG_AFTER (5 * MINUTE)
enum { MAX_CONNECTIONS = 64, MAX_CONNECTIONS_OF_HOST = 8, IDLE_SECONDS = 10 };

struct dra_counters dra_counters;

static char *print_counters(void)
{
    char *text = NULL;
#define PRINT(name, type, help) \
    text_join(&text, "", \
              "# HELP gpupool_dra_" #name " " help ".\n# TYPE gpupool_dra_" #name " " type \
              "\ngpupool_dra_" #name " %" PRIu64 "\n", \
              (uint64_t)dra_counters.name);
    DRA_COUNTERS(PRINT)
    return text;
}

static const char *why_not_live(void)
{
    uint64_t surveyed_at = dra_counters.surveyed_at;
    return surveyed_at && monotonic_ns() - surveyed_at > HUNG_AFTER ? "its upkeep hangs" : NULL;
}

static const char *why_not_ready(void)
{
    if (!dra_counters.daemon_up)
        return "it cannot use the daemon";
    if (dra_counters.feature_gate_missing)
        return "the cluster lacks the feature gate DRAConsumableCapacity";
    return dra_counters.slices_current ? NULL : "it has not published its devices";
}

static unsigned print_probe(const char *fault, char **out)
{
    *out = fault ? text_of("not serving: %s\n", fault) : text_of("serving\n");
    return fault ? MHD_HTTP_SERVICE_UNAVAILABLE : MHD_HTTP_OK;
}

static unsigned print_page(const char *path, char **out)
{
    if (strcmp(path, "/healthz") == 0)
        return print_probe(why_not_live(), out);
    if (strcmp(path, "/readyz") == 0)
        return print_probe(why_not_ready(), out);
    if (strcmp(path, "/metrics") == 0) {
        *out = print_counters();
        return MHD_HTTP_OK;
    }
    *out = text_of("gpupool-dra serves /metrics, /healthz and /readyz\n");
    return MHD_HTTP_NOT_FOUND;
}

static enum MHD_Result answer(void *context, struct MHD_Connection *connection, const char *path,
                              const char *method, const char *version, const char *upload,
                              size_t *upload_size, void **state)
{
    (void)context, (void)method, (void)version, (void)upload, (void)upload_size, (void)state;
    char *page;
    unsigned status = print_page(path, &page);
    struct MHD_Response *response =
        or_exit(MHD_create_response_from_buffer(strlen(page), page, MHD_RESPMEM_MUST_FREE));
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE, "text/plain; version=0.0.4");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

gpupool_error *metrics_start(const struct address *address)
{
    struct addrinfo *found;
    TRY(address_resolve(address, &found));
    unsigned flags = MHD_USE_AUTO_INTERNAL_THREAD;
    if (found->ai_family == AF_INET6)
        flags |= MHD_USE_DUAL_STACK;
    struct MHD_Daemon *daemon = MHD_start_daemon(
        flags, 0, NULL, NULL, answer, NULL, MHD_OPTION_SOCK_ADDR, found->ai_addr,
        MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS, MHD_OPTION_PER_IP_CONNECTION_LIMIT,
        MAX_CONNECTIONS_OF_HOST, MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
    int cause = errno;
    freeaddrinfo(found);
    if (!daemon)
        return error_new(STATUS_UNAVAILABLE, "cannot listen on %s: %s", address->text,
                         strerror(cause));
    struct address bound = *address;
    address_set_tcp(&bound, address->host,
                    MHD_get_daemon_info(daemon, MHD_DAEMON_INFO_BIND_PORT)->port);
    log_info("metrics at http://%s/metrics", bound.text);
    return NULL;
}
