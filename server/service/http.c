#include "server/service/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <netdb.h>
#include <stdlib.h>

#include "server/service/metrics.h"

enum { MAX_CONNECTIONS = 128, IDLE_SECONDS = 10 };

static unsigned write_page(struct service *service, const char *method, const char *path,
                           FILE *body)
{
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return MHD_HTTP_METHOD_NOT_ALLOWED;
    if (strcmp(path, "/metrics") == 0) {
        metrics_write(service, body);
        return MHD_HTTP_OK;
    }
    bool asks_liveness = strcmp(path, "/healthz") == 0;
    if (!asks_liveness && strcmp(path, "/readyz") != 0) {
        (void)fputs("gpupoold serves /metrics, /healthz and /readyz\n", body);
        return MHD_HTTP_NOT_FOUND;
    }
    struct health health = service_health(service);
    bool is_well = asks_liveness ? health.is_live : health.is_ready;
    (void)fputs(is_well ? "serving\n" : "not serving\n", body);
    return is_well ? MHD_HTTP_OK : MHD_HTTP_SERVICE_UNAVAILABLE;
}

static enum MHD_Result on_request(void *service, struct MHD_Connection *connection,
                                  const char *path, const char *method, const char *version,
                                  const char *upload, size_t *upload_size, void **state)
{
    (void)version, (void)upload, (void)upload_size, (void)state;
    char *text = NULL;
    size_t size = 0;
    FILE *body = open_memstream(&text, &size);
    if (!body)
        return MHD_NO;
    unsigned status = write_page(service, method, path, body);
    bool is_whole = !ferror(body);
    struct MHD_Response *response =
        fclose(body) == 0 && is_whole
            ? MHD_create_response_from_buffer(size, text, MHD_RESPMEM_MUST_COPY)
            : NULL;
    free(text);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

gpupool_error *http_start(struct service *service, struct address *address, struct http **out)
{
    struct addrinfo *all;
    TRY(address_resolve(address, &all));
    /* Of a name's addresses, IPv4 is the one that every scraper can reach. */
    const struct addrinfo *chosen = all;
    while (chosen->ai_family != AF_INET && chosen->ai_next)
        chosen = chosen->ai_next;
    unsigned flags =
        MHD_USE_AUTO_INTERNAL_THREAD | (chosen->ai_family == AF_INET6 ? MHD_USE_DUAL_STACK : 0);
    struct MHD_Daemon *daemon = MHD_start_daemon(
        flags, address->port, NULL, NULL, on_request, service, MHD_OPTION_SOCK_ADDR,
        chosen->ai_addr, MHD_OPTION_CONNECTION_LIMIT, MAX_CONNECTIONS,
        MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
    int cause = errno;
    freeaddrinfo(all);
    if (!daemon)
        return error_new(STATUS_UNAVAILABLE, "cannot serve metrics on %s: %s", address->text,
                         strerror(cause));
    address_set_tcp(address, address->host,
                    MHD_get_daemon_info(daemon, MHD_DAEMON_INFO_BIND_PORT)->port);
    *out = (struct http *)daemon;
    return NULL;
}

void http_stop(struct http *http)
{
    if (http)
        MHD_stop_daemon((struct MHD_Daemon *)http);
}
