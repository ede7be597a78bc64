#include "server/daemon/startup.h"

#include <string.h>
#include <strings.h>

#include "common/service/log.h"
#include "server/backend/cgroup.h"
#include "server/daemon/devices.h"
#include "server/daemon/simulation.h"
#include "server/daemon/ulimits.h"
#include "server/node/lifecycle.h"
#include "server/node/vault_status.h"

/* For the threads that have yet to start, and the files that a reload or a repair opens. */
enum { LATER_DESCRIPTORS = 16 };

gpupool_error *daemon_init(struct daemon *daemon)
{
    daemon->options = daemon->reloader.config->options;
    if (daemon->options.simulate[0])
        TRY(simulation_prepare(&daemon->options));
    TRY(access_new(daemon->options.tls_client_ca[0], &daemon->access));
    node_init(&daemon->node, daemon->access, daemon->options.node_name);
    daemon->node.fails_connections = &daemon->connections.is_failing;
    daemon->memory_bytes = min_u64(uv_get_total_memory(), cgroup_memory_limit());
    return NULL;
}

static void log_transport_error(const char *message)
{
    /* An abort follows, which an event would not outlive. */
    if (strncasecmp(message, "assertion failed", strlen("assertion failed")) == 0)
        log_error("gRPC: %s", message);
    else
        log_event("transport_error", &(struct log_field){"message", message, 0}, 1);
}

static void log_connection(const char *event, const char *reason, const char *peer)
{
    struct log_field fields[2];
    size_t count = 0;
    if (*reason)
        fields[count++] = (struct log_field){"reason", reason, 0};
    if (*peer)
        fields[count++] = (struct log_field){"peer", peer, 0};
    log_event(event, fields, count);
}

static gpupool_error *make_server(struct daemon *daemon)
{
    struct rpc_server_config config = methods_configure(&daemon->methods, &daemon->node);
    config.connections = &daemon->connections;
    config.report_connection = log_connection;
    TRY(direct_start(&daemon->node, &config, &daemon->direct));
    TRY(ulimits_try_threads());
    rpc_divert_log(log_transport_error);
    TRY(rpc_server_new(&config, &daemon->server));
    return reloader_start(&daemon->reloader, daemon->access, daemon->server);
}

static gpupool_error *start_http(struct daemon *daemon)
{
    struct listeners *listeners = &daemon->http_listeners;
    int fds[HTTP_MAX_LISTENERS];
    _Static_assert(COUNT_OF(fds) >= MAX_ADDRESSES_OF_NAME, "a name may have more addresses");
    TRY(listeners_open_metrics(listeners, &daemon->options.metrics));
    for (size_t i = 0; i < listeners->count; i++) {
        fds[i] = listeners->items[i].fd;
        log_info("serving metrics at http://%s/metrics", listeners->items[i].address.text);
    }
    return http_start(&daemon->node, &daemon->connections, fds, listeners->count, &daemon->http);
}

static gpupool_error *serve_on(struct daemon *daemon, const struct listener *listener)
{
    rpc_server_listen(daemon->server, listener->fd);
    if (address_is_unix(&listener->address) && listener->map_file.fd >= 0)
        return map_sockets_listen(&daemon->map_sockets, &daemon->node, listener->map_file.fd,
                                  listener->map_file.name.sun_path);
    if (address_is_unix(&listener->address))
        log_warning("%s has no map socket: its path leaves no room for \".map\"",
                    listener->address.text);
    return NULL;
}

static void log_listener(const struct daemon *daemon, const struct listener *listener)
{
    const struct address *address = &listener->address;
    bool is_tcp = !address_is_unix(address);
    bool has_tls = is_tcp && daemon->options.tls_cert[0];
    log_info("listening on %s%s", address->text, has_tls ? " with TLS" : "");
    if (is_tcp && !daemon->reloader.config->tenant_config->tenant_count &&
        !daemon->options.tls_client_ca[0])
        log_warning("there are no tenants, so %s can read and change all memory through %s; "
                    "gpupool init writes a config with tenants",
                    listener->is_loopback ? "any user of this machine" : "anyone on the network",
                    address->text);
}

/* The addresses are claimed first, so that a second daemon never touches the GPUs. */
gpupool_error *daemon_start(struct daemon *daemon)
{
    struct listeners *listeners = &daemon->listeners;
    TRY(ulimits_check());
    TRY(log_start(daemon->options.log_format));
    TRY(make_server(daemon));
    TRY(listeners_open(listeners, daemon->reloader.config));
    TRY(daemon_open_devices(daemon));
    for (size_t i = 0; i < listeners->count; i++)
        TRY(serve_on(daemon, &listeners->items[i]));
    TRY(map_sockets_resume(&daemon->map_sockets, &daemon->node));
    if (daemon->options.metrics.text[0])
        TRY(start_http(daemon));
    /* Those of clients' memory have shares of their own. */
    daemon->own_descriptors = subtract_floor(ulimits_descriptors_in_use(daemon->found_descriptors),
                                             node_vault_status(&daemon->node).descriptor_count) +
                              LATER_DESCRIPTORS;
    daemon_share_out_room(daemon);
    TRY(rpc_server_start(daemon->server));
    for (size_t i = 0; i < listeners->count; i++)
        log_listener(daemon, &listeners->items[i]);
    return file_watcher_start(&daemon->file_watcher, &daemon->reloader, listeners, &daemon->node,
                              daemon->map_sockets);
}
