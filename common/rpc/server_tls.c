/* The server's certificates, which can be replaced as it runs, and those of its clients. */
#include <grpc/support/string_util.h>
#include <stdlib.h>

#include "common/rpc/server_parts.h"

/* gRPC asks for each port by itself whether the certificates have changed. */
struct port {
    struct server_tls *tls;
    uint64_t generation; /* The last that it was given. */
    struct port *next;
};

struct server_tls {
    uv_mutex_t lock;
    char *certificate, *key, *client_ca;
    uint64_t generation;
    struct port *ports;
};

static grpc_ssl_certificate_config_reload_status fetch(void *state,
                                                       grpc_ssl_server_certificate_config **out)
{
    struct port *port = state;
    struct server_tls *tls = port->tls;
    uv_mutex_lock(&tls->lock);
    bool is_new = port->generation != tls->generation;
    /* gRPC 1.51 aborts without roots here, even if it asks no client for a certificate. */
    const char *roots = tls->client_ca ? tls->client_ca : tls->certificate;
    if (is_new)
        *out = grpc_ssl_server_certificate_config_create(
            roots, &(grpc_ssl_pem_key_cert_pair){tls->key, tls->certificate}, 1);
    port->generation = tls->generation;
    uv_mutex_unlock(&tls->lock);
    return is_new ? GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_NEW
                  : GRPC_SSL_CERTIFICATE_CONFIG_RELOAD_UNCHANGED;
}

grpc_server_credentials *server_tls_credentials(struct server_tls *tls)
{
    struct port *port = malloc(sizeof *port);
    if (!port)
        return NULL;
    *port = (struct port){.tls = tls, .next = tls->ports};
    tls->ports = port;
    return grpc_ssl_server_credentials_create_with_options(
        grpc_ssl_server_credentials_create_options_using_config_fetcher(
            tls->client_ca ? GRPC_SSL_REQUEST_CLIENT_CERTIFICATE_AND_VERIFY
                           : GRPC_SSL_DONT_REQUEST_CLIENT_CERTIFICATE,
            fetch, port));
}

static void replace(char **text, const char *by)
{
    gpr_free(*text);
    *text = gpr_strdup(by);
}

gpupool_error *rpc_server_set_tls(struct rpc_server *server, const struct rpc_tls *texts)
{
    bool is_first = !server->tls;
    if (is_first) {
        if (!(server->tls = calloc(1, sizeof *server->tls)))
            return error_no_memory();
        uv_mutex_init(&server->tls->lock);
    }
    struct server_tls *tls = server->tls;
    uv_mutex_lock(&tls->lock);
    replace(&tls->certificate, texts->certificate);
    replace(&tls->key, texts->key);
    if (texts->client_ca && (is_first || tls->client_ca))
        replace(&tls->client_ca, texts->client_ca);
    tls->generation++;
    uv_mutex_unlock(&tls->lock);
    return NULL;
}

void server_tls_free(struct server_tls *tls)
{
    if (!tls)
        return;
    for (struct port *port; (port = tls->ports); free(port))
        tls->ports = port->next;
    gpr_free(tls->certificate);
    gpr_free(tls->key);
    gpr_free(tls->client_ca);
    uv_mutex_destroy(&tls->lock);
    free(tls);
}

enum rpc_security rpc_call_security(const struct rpc_call *call,
                                    void (*visit)(void *state, struct rpc_text name), void *state)
{
    grpc_auth_context *context = grpc_call_auth_context(call->grpc);
    if (!context)
        return RPC_PLAIN;
    bool is_tls = false, has_certificate = false;
    grpc_auth_property_iterator all = grpc_auth_context_property_iterator(context);
    for (const grpc_auth_property *property; (property = grpc_auth_property_iterator_next(&all));) {
        if (strcmp(property->name, GRPC_TRANSPORT_SECURITY_TYPE_PROPERTY_NAME) == 0)
            is_tls = strcmp(property->value, GRPC_SSL_TRANSPORT_SECURITY_TYPE) == 0;
        has_certificate |= strcmp(property->name, GRPC_X509_PEM_CERT_PROPERTY_NAME) == 0;
        if (strcmp(property->name, GRPC_X509_CN_PROPERTY_NAME) == 0 ||
            strcmp(property->name, GRPC_X509_SAN_PROPERTY_NAME) == 0)
            visit(state, (struct rpc_text){property->value, property->value_length});
    }
    grpc_auth_context_release(context);
    return has_certificate ? RPC_TLS_WITH_CERTIFICATE : is_tls ? RPC_TLS : RPC_PLAIN;
}
