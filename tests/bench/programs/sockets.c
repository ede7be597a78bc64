#include "tests/bench/programs/sockets.h"

#include <errno.h>
#include <fcntl.h>
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

#include "common/base.h"
#include "tests/bench/programs/worker.h"

static struct sockaddr_in loopback(uint16_t port)
{
    return (struct sockaddr_in){
        .sin_family = AF_INET, .sin_port = htons(port), .sin_addr = {htonl(INADDR_LOOPBACK)}};
}

static int without_delay(int peer)
{
    MUST(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
    return peer;
}

int listen_and_tell(void)
{
    int listener = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = loopback(0);
    MUST(bind(listener, (struct sockaddr *)&address, sizeof address) == 0);
    MUST(listen(listener, SOMAXCONN) == 0);
    MUST(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    MUST(printf("%d\n", ntohs(address.sin_port)) > 0 && fflush(stdout) == 0);
    return listener;
}

int accept_from(int listener)
{
    return without_delay(accept(listener, NULL, NULL));
}

int connect_to(const char *port)
{
    int peer = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = loopback((uint16_t)strtoul(port, NULL, 10));
    MUST(connect(peer, (struct sockaddr *)&address, sizeof address) == 0);
    return without_delay(peer);
}

void never_block(int peer)
{
    MUST(fcntl(peer, F_SETFL, O_NONBLOCK) == 0);
}

/* Sets `moved` to a system call's result, once that is not a refusal to wait. */
#define PERSIST(moved, call) \
    while (((moved) = (call)) < 0 && errno == EAGAIN) \
    continue

bool send_all(int peer, const void *bytes, size_t size)
{
    for (ssize_t sent; size; size -= (size_t)sent, bytes = (const char *)bytes + sent) {
        PERSIST(sent, send(peer, bytes, size, MSG_NOSIGNAL));
        if (sent <= 0)
            return false;
    }
    return true;
}

bool send_parts(int peer, struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t sent;
    PERSIST(sent, sendmsg(peer, &message, MSG_NOSIGNAL));
    if (sent <= 0)
        return false;
    for (size_t i = 0; i < count; i++) {
        size_t gone = min_u64((size_t)sent, parts[i].iov_len);
        sent -= (ssize_t)gone;
        if (!send_all(peer, (char *)parts[i].iov_base + gone, parts[i].iov_len - gone))
            return false;
    }
    return true;
}

size_t receive_some(int peer, struct iovec *parts, size_t count)
{
    struct msghdr message = {.msg_iov = parts, .msg_iovlen = count};
    ssize_t got;
    PERSIST(got, recvmsg(peer, &message, 0));
    return got > 0 ? (size_t)got : 0;
}

bool receive_all(int peer, void *bytes, size_t size)
{
    for (ssize_t got; size; size -= (size_t)got, bytes = (char *)bytes + got) {
        PERSIST(got, recv(peer, bytes, size, MSG_WAITALL));
        if (got <= 0)
            return false;
    }
    return true;
}
