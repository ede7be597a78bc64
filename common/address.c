#include "common/address.h"

#include <arpa/inet.h>
#include <ctype.h>
#include <libgen.h>
#include <netdb.h>
#include <stdio.h>
#include <string.h>
#include <strings.h>
#include <sys/stat.h>
#include <unistd.h>

#include "common/limits.h"
#include "common/text.h"
#include "common/units.h"

#define SYSTEM_SOCKET "/run/gpupool/gpupool.sock"
#define BLANKS " \t"
#define SEPARATORS BLANKS ",\r\n\v\f"

static gpupool_error *not_an_address(const char *text, const char *cause)
{
    return error_new(STATUS_INVALID_ARGUMENT,
                     "\"%s\" is not an address (%s); write unix:PATH or HOST:PORT", text, cause);
}

static gpupool_error *set_unix(struct address *address, const char *path)
{
    if (!*path)
        return not_an_address("unix:", "the path is missing");
    /* After "unix:", more slashes would be read back as those of a URI. */
    while (path[0] == '/' && path[1] == '/')
        path++;
    if (strlen(path) >= sizeof address->path)
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the socket path \"%s\" has %zu bytes, and the system allows %zu", path,
                         strlen(path), sizeof address->path - 1);
    *address = (struct address){0};
    text_copy(address->path, sizeof address->path, path);
    (void)snprintf(address->text, sizeof address->text, "unix:%s", path);
    return NULL;
}

void address_set_tcp(struct address *address, const char *host, uint16_t port)
{
    struct address tcp = {.port = port};
    text_copy(tcp.host, sizeof tcp.host, host);
    for (char *at = tcp.host; *at; at++)
        *at = (char)tolower((unsigned char)*at);
    /* gRPC compares an address with a certificate's as text, in this spelling. */
    struct in6_addr v6;
    if (inet_pton(AF_INET6, host, &v6) == 1)
        inet_ntop(AF_INET6, &v6, tcp.host, sizeof tcp.host);
    (void)snprintf(tcp.text, sizeof tcp.text, strchr(host, ':') ? "[%s]:%u" : "%s:%u", tcp.host,
                   port);
    *address = tcp;
}

static gpupool_error *parse_tcp(const char *text, char *host, struct address *out)
{
    char *port_text = strrchr(host, ':');
    if (strstr(host, "://"))
        return not_an_address(text, "it takes no scheme");
    if (*host == '[') {
        host++;
        char *end = strchr(host, ']');
        if (!end || (end[1] && end[1] != ':'))
            return not_an_address(text, "the brackets are wrong");
        port_text = end[1] ? end + 1 : NULL;
        *end = '\0';
    } else if (port_text != strchr(host, ':')) {
        return not_an_address(text, "an IPv6 host goes in brackets");
    }

    uint64_t port = DEFAULT_PORT;
    if (port_text) {
        *port_text = '\0';
        if (!parse_u64(port_text + 1, &port) || port > UINT16_MAX)
            return not_an_address(text, "the port is not a number up to 65535");
    }
    if (!*host)
        return not_an_address(text, "the host is missing");
    /* With its port, either would be read back as a socket's path. */
    if (*host == '.' || strcasecmp(host, "unix") == 0)
        return not_an_address(text, "the host is not a name or an IP address");
    for (const char *at = host; *at; at++)
        if (!isalnum((unsigned char)*at) && !strchr(".-_:", *at))
            return not_an_address(text, "the host is not a name or an IP address");
    if (strlen(host) >= sizeof out->host)
        return not_an_address(text, "the host is too long");
    address_set_tcp(out, host, (uint16_t)port);
    return NULL;
}

static bool starts_with(const char *text, const char *prefix)
{
    return strncasecmp(text, prefix, strlen(prefix)) == 0;
}

gpupool_error *address_parse(const char *text, struct address *out)
{
    char copy[2 * ADDRESS_BYTES];
    if (strlen(text) >= sizeof copy)
        return not_an_address(text, "it is too long");
    text_copy(copy, sizeof copy, text);
    char *at = text_trim(copy);
    if (starts_with(at, "unix:///"))
        return set_unix(out, at + strlen("unix://"));
    if (starts_with(at, "unix:"))
        return set_unix(out, at + strlen("unix:"));
    if (*at == '/' || *at == '.')
        return set_unix(out, at);
    return parse_tcp(text, at, out);
}

gpupool_error *address_parse_unix(const char *text, struct address *out)
{
    TRY(address_parse(text, out));
    if (!address_is_unix(out))
        return error_new(STATUS_INVALID_ARGUMENT, "\"%s\" is not unix:PATH", text);
    return NULL;
}

static bool is_path(const char *text)
{
    return starts_with(text, "unix:") || *text == '/' || *text == '.';
}

/* Whether a word is plainly an address, and not more of a path that has a space in it. */
static bool starts_address(const char *word)
{
    static const char *const prefixes[] = {"unix:", "dns:", "/", "./", "../"};
    for (size_t i = 0; i < COUNT_OF(prefixes); i++)
        if (starts_with(word, prefixes[i]))
            return true;
    size_t length = strcspn(word, SEPARATORS);
    return memchr(word, ':', length) && !memchr(word, '/', length);
}

char *address_next_in_list(char **list)
{
    char *item = *list + strspn(*list, SEPARATORS);
    char *end = item + strcspn(item, SEPARATORS);
    while (is_path(item)) {
        char *word = end + strspn(end, BLANKS);
        size_t length = strcspn(word, SEPARATORS);
        if (length == 0 || starts_address(word))
            break;
        end = word + length;
    }
    *list = *end ? end + 1 : end;
    *end = '\0';
    return *item ? item : NULL;
}

bool address_has_host_name(const struct address *address)
{
    struct in_addr v4;
    return !address_is_unix(address) && !strchr(address->host, ':') &&
           inet_pton(AF_INET, address->host, &v4) != 1;
}

bool address_is_local(const struct address *address)
{
    struct in_addr v4;
    struct in6_addr v6;
    if (inet_pton(AF_INET, address->host, &v4) == 1)
        return ntohl(v4.s_addr) >> IN_CLASSA_NSHIFT == IN_LOOPBACKNET;
    if (inet_pton(AF_INET6, address->host, &v6) == 1)
        return IN6_IS_ADDR_LOOPBACK(&v6);
    return address_is_unix(address) || strcmp(address->host, "localhost") == 0;
}

gpupool_error *address_resolve(const struct address *address, struct addrinfo **out)
{
    char port[8];
    struct addrinfo hints = {.ai_socktype = SOCK_STREAM, .ai_flags = AI_NUMERICSERV};
    (void)snprintf(port, sizeof port, "%u", address->port);
    int result = getaddrinfo(address->host, port, &hints, out);
    if (result != 0)
        return error_new(STATUS_UNAVAILABLE, "cannot look up %s: %s", address->host,
                         gai_strerror(result));
    return NULL;
}

gpupool_error *address_default_listener(struct address *out)
{
    if (geteuid() == 0)
        return set_unix(out, SYSTEM_SOCKET);
    char path[2 * ADDRESS_BYTES];
    const char *runtime = text_from_environment("XDG_RUNTIME_DIR");
    if (runtime)
        (void)snprintf(path, sizeof path, "%s/gpupool/gpupool.sock", runtime);
    else
        (void)snprintf(path, sizeof path, "/tmp/gpupool-%u/gpupool.sock", geteuid());
    TRY(set_unix(out, path));

    /* Anyone can make a folder in /tmp, and its owner could swap the socket for their own. */
    struct stat folder;
    if (lstat(dirname(path), &folder) == 0 &&
        (!S_ISDIR(folder.st_mode) || folder.st_uid != geteuid()))
        return error_new(STATUS_INVALID_ARGUMENT,
                         "the default socket's folder %s is not this user's own; remove it or "
                         "give an address",
                         path);
    return NULL;
}

gpupool_error *address_default_server(struct address *out)
{
    gpupool_error *error = address_default_listener(out);
    if ((!error && access(out->path, F_OK) == 0) || access("/run/gpupool", F_OK) != 0)
        return error;
    error_free(error);
    return set_unix(out, SYSTEM_SOCKET);
}
