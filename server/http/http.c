#include "server/http/http.h"

#include <errno.h>
#include <microhttpd.h>
#include <poll.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <unistd.h>

#include "common/accept.h"
#include "server/http/metrics.h"
#include "server/node/health.h"

enum { LEAST_CONNECTIONS = 4, MAX_CONNECTIONS = 64, IDLE_SECONDS = 10 };
enum { FAILURE_PAUSE_MS = 20, ACCEPTS_IN_A_TURN = 1024 };

struct http {
    struct MHD_Daemon *daemon;
    struct node *node;
    const struct rpc_connections *grpc_connections;
    struct rpc_connections connections;
    uv_thread_t thread;
    bool has_thread;
    _Atomic size_t room;

    /* The stop signal, libmicrohttpd's epoll, and the listeners. */
    struct pollfd fds[2 + HTTP_MAX_LISTENERS];
    size_t fd_count;
    /* Oldest first. */
    struct client {
        int fd;
        struct accepted peer;
        bool is_new; /* libmicrohttpd does not have it yet. */
    } clients[MAX_CONNECTIONS + 1];
    size_t client_count;
};

enum { STOP_SIGNAL, EVENTS, FIRST_LISTENER };

/* ---- Pages ---- */

static unsigned write_probe(struct node *node, enum probe probe, FILE *body)
{
    if (health_probe(node_health(node), probe) != PROBE_SERVING) {
        (void)fputs("not serving\n", body);
        return MHD_HTTP_SERVICE_UNAVAILABLE;
    }
    (void)fputs("serving\n", body);
    return MHD_HTTP_OK;
}

static unsigned write_page(struct http *http, const char *method, const char *path, FILE *body)
{
    if (strcmp(method, "GET") != 0 && strcmp(method, "HEAD") != 0)
        return MHD_HTTP_METHOD_NOT_ALLOWED;
    if (strcmp(path, "/metrics") == 0) {
        metrics_write(http->node, http->grpc_connections, &http->connections, body);
        return MHD_HTTP_OK;
    }
    if (strcmp(path, "/healthz") == 0)
        return write_probe(http->node, PROBE_LIVENESS, body);
    if (strcmp(path, "/readyz") == 0)
        return write_probe(http->node, PROBE_READINESS, body);
    (void)fputs("gpupoold serves /metrics, /healthz and /readyz\n", body);
    return MHD_HTTP_NOT_FOUND;
}

static enum MHD_Result on_request(void *http, struct MHD_Connection *connection, const char *path,
                                  const char *method, const char *version, const char *upload,
                                  size_t *upload_size, void **state)
{
    (void)version;
    (void)upload;
    (void)upload_size;
    (void)state;
    char *text = NULL;
    size_t size = 0;
    FILE *body = open_memstream(&text, &size);
    if (!body)
        return MHD_NO;
    unsigned status = write_page(http, method, path, body);
    bool is_whole = !ferror(body);
    struct MHD_Response *response = NULL;
    if (fclose(body) == 0 && is_whole)
        response = MHD_create_response_from_buffer(size, text, MHD_RESPMEM_MUST_COPY);
    free(text);
    if (!response)
        return MHD_NO;
    MHD_add_response_header(response, MHD_HTTP_HEADER_CONTENT_TYPE,
                            "text/plain; version=0.0.4; charset=utf-8");
    enum MHD_Result result = MHD_queue_response(connection, status, response);
    MHD_destroy_response(response);
    return result;
}

/* ---- Connections ---- */

static void forget_client(struct http *http, int fd)
{
    size_t kept = 0;
    for (size_t i = 0; i < http->client_count; i++)
        if (http->clients[i].fd != fd)
            http->clients[kept++] = http->clients[i];
    http->client_count = kept;
    http->connections.open = kept;
}

static void on_connection(void *http, struct MHD_Connection *connection, void **state,
                          enum MHD_ConnectionNotificationCode code)
{
    (void)state;
    if (code == MHD_CONNECTION_NOTIFY_CLOSED)
        forget_client(
            http,
            MHD_get_connection_info(connection, MHD_CONNECTION_INFO_CONNECTION_FD)->connect_fd);
}

/* Nobody has an identity here, so the oldest connection of the host that has the most gives way. */
static void shed_one(struct http *http)
{
    INVARIANT(http->client_count > 0);
    const struct client *victim = http->clients;
    size_t most = 0;
    for (size_t i = 0; i < http->client_count; i++) {
        size_t count = 0;
        for (size_t k = i; k < http->client_count; k++)
            if (http->clients[k].peer.origin == http->clients[i].peer.origin)
                count++;
        if (count > most) {
            most = count;
            victim = &http->clients[i];
        }
    }
    if (victim->is_new)
        close(victim->fd);
    else
        shutdown(victim->fd, SHUT_RDWR);
    forget_client(http, victim->fd);
    http->connections.shed++;
}

/* A page costs far more than this, so a crowd that asks for pages would fill the queue. */
static void accept_some(struct http *http, int listener)
{
    for (int i = 0; i < ACCEPTS_IN_A_TURN; i++) {
        struct client client = {.is_new = true};
        client.fd = accept_from(listener, &client.peer);
        if (client.fd < 0) {
            /* It backs off, since without a descriptor to spare the listener stays readable. */
            if (errno != EAGAIN)
                uv_sleep(FAILURE_PAUSE_MS);
            return;
        }
        /* libmicrohttpd closes a connection that it has no memory for without a word. */
        forget_client(http, client.fd);
        INVARIANT(http->client_count < COUNT_OF(http->clients));
        http->clients[http->client_count++] = client;
        http->connections.open = http->client_count;
        while (http->client_count > http->room)
            shed_one(http);
    }
}

static void serve_new_clients(struct http *http)
{
    for (size_t i = http->client_count; i > 0 && http->clients[i - 1].is_new; i--) {
        http->clients[i - 1].is_new = false;
        struct client client = http->clients[i - 1];
        if (MHD_add_connection(http->daemon, client.fd, (struct sockaddr *)&client.peer.name,
                               client.peer.name_size) != MHD_YES) {
            forget_client(http, client.fd);
            http->connections.refused++;
        }
    }
}

/* Until libmicrohttpd has something to do, or -1 if only an event can bring that about. */
static int wait_ms(struct http *http)
{
    MHD_UNSIGNED_LONG_LONG timeout_ms;
    if (MHD_get_timeout(http->daemon, &timeout_ms) != MHD_YES)
        return -1;
    return (int)min_u64(timeout_ms, INT32_MAX);
}

static void run(void *argument)
{
    struct http *http = argument;
    while (!http->fds[STOP_SIGNAL].revents) {
        /* It backs off after a failure, which is the kernel's lack of memory. */
        if (poll(http->fds, http->fd_count, wait_ms(http)) < 0)
            uv_sleep(FAILURE_PAUSE_MS);
        for (size_t i = FIRST_LISTENER; i < http->fd_count; i++)
            if (http->fds[i].revents)
                accept_some(http, http->fds[i].fd);
        serve_new_clients(http);
        MHD_run(http->daemon);
    }
}

gpupool_error *http_start(struct node *node, const struct rpc_connections *grpc_connections,
                          const int *listeners, size_t count, struct http **out)
{
    struct http *http = calloc(1, sizeof *http);
    if (!http)
        return error_no_memory();
    INVARIANT(count <= HTTP_MAX_LISTENERS);
    http->node = node;
    http->grpc_connections = grpc_connections;
    http->room = LEAST_CONNECTIONS;
    http->fds[STOP_SIGNAL] = (struct pollfd){eventfd(0, EFD_CLOEXEC), POLLIN, 0};
    http->fd_count = FIRST_LISTENER;
    for (size_t i = 0; i < count; i++)
        http->fds[http->fd_count++] = (struct pollfd){listeners[i], POLLIN, 0};
    http->daemon =
        MHD_start_daemon(MHD_USE_EPOLL | MHD_USE_NO_LISTEN_SOCKET, 0, NULL, NULL, on_request, http,
                         MHD_OPTION_NOTIFY_CONNECTION, on_connection, http,
                         MHD_OPTION_CONNECTION_TIMEOUT, IDLE_SECONDS, MHD_OPTION_END);
    if (http->daemon && http->fds[STOP_SIGNAL].fd >= 0) {
        int events = MHD_get_daemon_info(http->daemon, MHD_DAEMON_INFO_EPOLL_FD)->epoll_fd;
        http->fds[EVENTS] = (struct pollfd){events, POLLIN, 0};
        http->has_thread = uv_thread_create(&http->thread, run, http) == 0;
    }
    if (!http->has_thread) {
        http_stop(http);
        return error_no_thread();
    }
    *out = http;
    return NULL;
}

size_t http_set_room(struct http *http, size_t descriptors)
{
    size_t room = min_u64(max_u64(descriptors / 2, LEAST_CONNECTIONS), MAX_CONNECTIONS);
    http->room = room;
    /* One that is shed keeps its descriptor until libmicrohttpd next runs. */
    return 2 * room;
}

void http_stop(struct http *http)
{
    if (!http)
        return;
    if (http->has_thread) {
        (void)eventfd_write(http->fds[STOP_SIGNAL].fd, 1);
        uv_thread_join(&http->thread);
    }
    if (http->daemon)
        MHD_stop_daemon(http->daemon);
    close(http->fds[STOP_SIGNAL].fd);
    free(http);
}
