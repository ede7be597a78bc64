#include "client/cli/commands/init/hosts.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <stdlib.h>
#include <string.h>

#include "client/cli/support/strings.h"
#include "common/address.h"

#define NAME_CHARACTERS "abcdefghijklmnopqrstuvwxyz0123456789-_"

enum { MAX_DNS_NAME = 253, MAX_DNS_LABEL = 63 };

bool is_ip_address(const char *host)
{
    struct in6_addr address;
    return inet_pton(AF_INET, host, &address) == 1 || inet_pton(AF_INET6, host, &address) == 1;
}

static bool is_dns_name(const char *host)
{
    if (strlen(host) > MAX_DNS_NAME)
        return false;
    const char *label = host;
    if (strncmp(label, "*.", strlen("*.")) == 0)
        label += strlen("*.");
    for (;;) {
        size_t length = strspn(label, NAME_CHARACTERS);
        if (length == 0 || length > MAX_DNS_LABEL || *label == '-')
            return false;
        /* What ends in a number is a mistyped address. */
        if (label[length] != '.')
            return !label[length] && strspn(label, "0123456789") < length;
        label += length + 1;
    }
}

/* Lowers the case, and removes the brackets of an IPv6 address or the final dot of a name. It works
 * in place, and gives the new start. */
static char *normalize(char *host)
{
    size_t length = strlen(host);
    for (char *at = host; *at; at++)
        if (isascii(*at))
            *at = (char)tolower(*at);
    if (length > 2 && host[0] == '[' && host[length - 1] == ']') {
        host[length - 1] = '\0';
        return host + 1;
    }
    if (length > 1 && host[length - 1] == '.')
        host[length - 1] = '\0';
    return host;
}

/* A certificate can hold names under which no client could reach the server. */
static gpupool_error *check_reachable(const char *host)
{
    struct address address;
    if (*host == '*' && !strchr(host + strlen("*."), '.'))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "gRPC matches no name with \"%s\": a wildcard needs two labels after it, "
                         "as in *.gpus.internal",
                         host);
    if (*host == '*')
        return NULL;
    char *text = text_of(strchr(host, ':') ? "[%s]" : "%s", host);
    gpupool_error *error = address_parse(text, &address);
    free(text);
    if (!error && strcmp(address.host, "::") == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "no client connects to %s", host);
    return error;
}

static gpupool_error *check_host(const char *host)
{
    if (strcmp(host, "0.0.0.0") == 0 || strcmp(host, "::") == 0)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "no client connects to %s; give the names or addresses that they use",
                         host);
    if (!is_ip_address(host) && !is_dns_name(host)) {
        const char *hint = strchr(host, ':') ? "; leave out any scheme or port" : "";
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not a DNS name or an IP address%s",
                         host, hint);
    }
    return check_reachable(host);
}

gpupool_error *hosts_normalize(struct words *hosts)
{
    struct words given = *hosts;
    *hosts = (struct words){0};
    for (size_t i = 0; i < given.count; i++) {
        char *rest = given.items[i];
        for (char *host = address_next_in_list(&rest); host; host = address_next_in_list(&rest))
            words_add(hosts, normalize(host));
    }
    free(given.items);

    if (hosts->count == 0)
        return error_new(STATUS_INVALID_ARGUMENT, "it is empty");
    for (size_t i = 0; i < hosts->count; i++)
        TRY(check_host(hosts->items[i]));
    return NULL;
}
