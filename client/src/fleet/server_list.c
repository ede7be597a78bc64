#include "client/src/fleet/server_list.h"

#include <stdlib.h>
#include <string.h>
#include <strings.h>

#include "client/src/base/addresses.h"
#include "client/src/base/parents.h"
#include "client/src/fleet/dns_names.h"
#include "client/src/fleet/servers.h"
#include "common/rpc/credentials.h"
#include "common/text.h"
#include "common/units.h"

#define DNS_PREFIX "dns:"

static gpupool_error *add_address(gpupool_client *client, const struct address *address)
{
    TRY(credentials_check_exposure(client->credentials, address));
    if (addresses_find(client, NULL, address->text))
        return NULL;
    return servers_add(client, address, NULL, NULL, client->server_count + client->dns_name_count);
}

static gpupool_error *add_dns_name(gpupool_client *client, const char *item)
{
    const char *rest = item + strlen(DNS_PREFIX);
    struct dns_name name = {.entry = client->server_count + client->dns_name_count};
    /* gRPC's own way to write it has three slashes. */
    if (strncmp(rest, "///", 3) == 0)
        rest += 3;
    gpupool_error *error = address_parse(rest, &name.address);
    bool is_valid = !error && !address_is_unix(&name.address);
    error_free(error);
    if (!is_valid)
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not an address; write dns:NAME:PORT",
                         item);
    (void)snprintf(name.text, sizeof name.text, DNS_PREFIX "%s", name.address.text);
    for (size_t i = 0; i < client->dns_name_count; i++)
        if (strcmp(client->dns_names[i].text, name.text) == 0)
            return NULL;
    client->dns_names[client->dns_name_count++] = name;
    return NULL;
}

/* "dns:7411" is a port of a host that is called dns. */
static bool is_dns_name(const char *item)
{
    uint64_t port;
    return strncasecmp(item, DNS_PREFIX, strlen(DNS_PREFIX)) == 0 &&
           !parse_u64(item + strlen(DNS_PREFIX), &port);
}

static gpupool_error *add_entries(gpupool_client *client, char *list)
{
    size_t most_names = 1;
    for (const char *at = strcasestr(list, DNS_PREFIX); at; at = strcasestr(at + 1, DNS_PREFIX))
        most_names++;
    client->dns_names = calloc(most_names, sizeof *client->dns_names);
    if (!client->dns_names)
        return error_no_memory();
    for (char *item = address_next_in_list(&list); item; item = address_next_in_list(&list)) {
        struct address address;
        if (is_dns_name(item)) {
            TRY(add_dns_name(client, item));
        } else {
            TRY(address_parse(item, &address));
            TRY(add_address(client, &address));
        }
    }
    if (client->server_count + client->dns_name_count == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "the list of servers is empty");
    return NULL;
}

static gpupool_error *add_list(gpupool_client *client, const char *list)
{
    char *copy = strdup(list);
    if (!copy)
        return error_no_memory();
    gpupool_error *error = add_entries(client, copy);
    free(copy);
    return error;
}

gpupool_error *server_list_read(gpupool_client *client, const char *list)
{
    const char *from_environment = text_from_environment("GPUPOOL_SERVERS");
    TRY(parents_check_vaults());
    client->has_jobs_servers = from_environment && (!list || strcmp(list, from_environment) == 0);
    if (list)
        return add_list(client, list);
    if (from_environment)
        return error_wrap(add_list(client, from_environment), "GPUPOOL_SERVERS");
    struct address address;
    TRY(address_default_server(&address));
    return add_address(client, &address);
}
