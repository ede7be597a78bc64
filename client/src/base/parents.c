#include "client/src/base/parents.h"

#include <stdlib.h>
#include <string.h>

#include "common/text.h"
#include "common/units.h"

#define LEASES "GPUPOOL_LEASES"
#define VAULTS "GPUPOOL_VAULTS"

typedef gpupool_error *item_visitor(uint64_t id, const struct address *address, void *state);

static gpupool_error *parse(char *list, const char *what, item_visitor *visit, void *state)
{
    for (char *item = text_next_item(&list); item; item = text_next_item(&list)) {
        struct address address;
        uint64_t id = 0;
        char *at = strchr(item, '@');
        if (!at)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not ID@ADDRESS", item);
        *at = '\0';
        if (!parse_u64(item, &id) || id == 0)
            return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not %s id", item, what);
        TRY(address_parse(at + 1, &address));
        if (visit)
            TRY(visit(id, &address, state));
    }
    return NULL;
}

static gpupool_error *visit_list(const char *variable, const char *what, item_visitor *visit,
                                 void *state)
{
    const char *text = text_from_environment(variable);
    if (!text)
        return NULL;
    char *list = strdup(text);
    gpupool_error *error = list ? parse(list, what, visit, state) : error_no_memory();
    free(list);
    return error_wrap(error, "%s", variable);
}

/* ---- Vaults ---- */

static gpupool_error *visit_vaults(item_visitor *visit, void *state)
{
    return visit_list(VAULTS, "a daemon's instance", visit, state);
}

gpupool_error *parents_check_vaults(void)
{
    return visit_vaults(NULL, NULL);
}

struct vault_query {
    const struct address *address;
    uint64_t instance_id;
};

static gpupool_error *match_vault(uint64_t id, const struct address *address, void *state)
{
    struct vault_query *query = state;
    if (strcmp(address->text, query->address->text) == 0)
        query->instance_id = id;
    return NULL;
}

uint64_t parents_vault_at(const struct address *address)
{
    struct vault_query query = {address, 0};
    error_free(visit_vaults(match_vault, &query));
    return query.instance_id;
}

struct server_query {
    const gpupool_client *client;
    bool is_lacking;
};

static gpupool_error *seek_server(uint64_t id, const struct address *address, void *state)
{
    struct server_query *query = state;
    for (size_t i = 0; i < query->client->server_count; i++) {
        const struct server *server = query->client->servers[i];
        if (server->instance_id == id || strcmp(server->address->text, address->text) == 0)
            return NULL;
    }
    query->is_lacking = true;
    return NULL;
}

bool parents_lack_server(const gpupool_client *client)
{
    INVARIANT(client_is_locked(client));
    struct server_query query = {client, false};
    error_free(visit_vaults(seek_server, &query));
    return query.is_lacking;
}

/* ---- Leases ---- */

struct lease_query {
    const struct server *server;
    struct parents *parents;
};

static bool was_at(const struct server *server, const struct address *address)
{
    return strcmp(address->text, server->address->text) == 0 ||
           (server->instance_id && parents_vault_at(address) == server->instance_id);
}

static gpupool_error *add_parent(uint64_t id, const struct address *address, void *state)
{
    const struct lease_query *query = state;
    if (query->server && !was_at(query->server, address))
        return NULL;
    if (query->parents->count == MAX_POSSIBLE_PARENTS)
        return error_new(STATUS_INVALID_ARGUMENT, "it has more than %d leases on one server",
                         MAX_POSSIBLE_PARENTS);
    query->parents->ids[query->parents->count++] = id;
    return NULL;
}

gpupool_error *parents_on(const struct server *server, struct parents *out)
{
    out->count = 0;
    return visit_list(LEASES, "a lease's", add_parent, &(struct lease_query){server, out});
}
