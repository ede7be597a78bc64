#include "common/accept.h"

#include <errno.h>
#include <netdb.h>
#include <string.h>

#include "common/text.h"

#define IPV4_PREFIX "::ffff:"

static void describe_process(int fd, struct accepted *peer)
{
    struct ucred process = {0};
    (void)getsockopt(fd, SOL_SOCKET, SO_PEERCRED, &process, &(socklen_t){sizeof process});
    text_copy(peer->address.text, sizeof peer->address.text, "unix");
    peer->origin = (unsigned)process.pid;
}

static void describe_host(struct accepted *peer)
{
    char whole[NI_MAXHOST] = "";
    getnameinfo((const struct sockaddr *)&peer->name, peer->name_size, whole, sizeof whole, NULL, 0,
                NI_NUMERICHOST);
    /* An IPv4 peer of an IPv6 socket is ::ffff:10.0.0.1. */
    const char *host = whole;
    if (strncmp(host, IPV4_PREFIX, strlen(IPV4_PREFIX)) == 0 && strchr(host, '.'))
        host += strlen(IPV4_PREFIX);
    /* Both families have the port in the same place. */
    address_set_tcp(&peer->address, host,
                    ntohs(((const struct sockaddr_in *)&peer->name)->sin_port));
    for (const char *at = host; *at; at++)
        peer->origin = peer->origin * 31 + (unsigned char)*at;
}

int accept_from(int listener, struct accepted *out)
{
    *out = (struct accepted){.name_size = sizeof out->name};
    int fd = accept4(listener, (struct sockaddr *)&out->name, &out->name_size,
                     SOCK_CLOEXEC | SOCK_NONBLOCK);
    if (fd < 0) {
        /* Linux also passes on the network errors of the connection itself. */
        if (errno != EMFILE && errno != ENFILE && errno != ENOMEM && errno != ENOBUFS)
            errno = EAGAIN;
    } else if (out->name.ss_family == AF_UNIX) {
        describe_process(fd, out);
    } else {
        describe_host(out);
    }
    return fd;
}
