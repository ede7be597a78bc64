/* Where a daemon listens: unix:PATH or HOST:PORT. */
#pragma once

#include "common/base.h"
#include "common/error.h"

#define ADDRESS_BYTES 320

struct address {
    char text[ADDRESS_BYTES]; /* In one spelling, fit for people and for comparison. */
    char path[108];           /* Empty for TCP. */
    char host[256];           /* Without brackets. */
    uint16_t port;
};

/* Also takes a bare path that starts with "/" or ".", and a host without a port. */
gpupool_error *address_parse(const char *text, struct address *out);
/* For where only a unix socket will do. */
gpupool_error *address_parse_unix(const char *text, struct address *out);

/* The next item of a list that commas, spaces or line ends separate, or NULL. It cuts up the list.
 * A space stays in a socket's path unless another path, or a host with its port, follows it. */
char *address_next_in_list(char **list);

void address_set_tcp(struct address *address, const char *host, uint16_t port);

static inline bool address_is_unix(const struct address *address)
{
    return address->path[0] != '\0';
}

/* Whether its host has to be looked up. */
bool address_has_host_name(const struct address *address);

/* Whether it is a unix socket, localhost or a literal loopback address. It looks nothing up. */
bool address_is_local(const struct address *address);

/* A TCP address's socket addresses, for freeaddrinfo. */
struct addrinfo;
gpupool_error *address_resolve(const struct address *address, struct addrinfo **out);

/* The socket that this user's daemon listens on by default. */
gpupool_error *address_default_listener(struct address *out);

/* Where a client looks by default: this user's daemon if it has a socket, else the system's. */
gpupool_error *address_default_server(struct address *out);
