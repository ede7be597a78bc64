/* The raw TCP baseline. With no argument it serves one connection on loopback and prints its port;
 * with a port it is the worker that connects to it. */
#include <netinet/in.h>
#include <netinet/tcp.h>
#include <stdio.h>
#include <stdlib.h>

#include "tests/bench/programs/loops.h"

struct request {
    uint64_t kind, size;
    uint8_t padding[REQUEST_BYTES - 16];
};
enum { ECHO, PREPARE, WRITE, READ };

static int peer;
static uint8_t reply[REPLY_BYTES];

static void send_all(const void *bytes, size_t size)
{
    for (ssize_t sent; size; size -= (size_t)sent, bytes = (const char *)bytes + sent)
        MUST((sent = send(peer, bytes, size, MSG_NOSIGNAL)) > 0);
}

/* False at the stream's end. */
static bool receive_all(void *bytes, size_t size)
{
    for (ssize_t got; size; size -= (size_t)got, bytes = (char *)bytes + got)
        if ((got = recv(peer, bytes, size, MSG_WAITALL)) <= 0)
            return false;
    return true;
}

static void take_peer(int descriptor)
{
    peer = descriptor;
    MUST(setsockopt(peer, IPPROTO_TCP, TCP_NODELAY, &(int){1}, sizeof(int)) == 0);
}

static void serve(int listener, struct sockaddr_in address)
{
    MUST(bind(listener, (struct sockaddr *)&address, sizeof address) == 0);
    MUST(listen(listener, 1) == 0);
    MUST(getsockname(listener, (struct sockaddr *)&address, &(socklen_t){sizeof address}) == 0);
    MUST(printf("%d\n", ntohs(address.sin_port)) > 0 && fflush(stdout) == 0);
    take_peer(accept(listener, NULL, NULL));
    for (struct request request; receive_all(&request, sizeof request);) {
        if (request.kind == PREPARE)
            host_prepare(request.size);
        else if (request.kind == WRITE)
            MUST(receive_all(host.bytes, host.size));
        if (request.kind == READ)
            send_all(host.bytes, host.size);
        else
            send_all(reply, sizeof reply);
    }
}

static void ask(uint64_t kind)
{
    send_all(&(struct request){.kind = kind, .size = host.size}, sizeof(struct request));
}

static void echo(void)
{
    ask(ECHO);
    MUST(receive_all(reply, sizeof reply));
}

static void write_all(void)
{
    ask(WRITE);
    send_all(host.bytes, host.size);
    MUST(receive_all(reply, sizeof reply));
}

static void read_all(void)
{
    ask(READ);
    MUST(receive_all(host.bytes, host.size));
}

static void prepare(uint64_t size)
{
    host_prepare(size);
    ask(PREPARE);
    MUST(receive_all(reply, sizeof reply));
    check_round_trip(write_all, read_all);
}

TIMED(echo)
TIMED(write_all)
TIMED(read_all)

int main(int count, char **words)
{
    int descriptor = socket(AF_INET, SOCK_STREAM, 0);
    struct sockaddr_in address = {.sin_family = AF_INET, .sin_addr = {htonl(INADDR_LOOPBACK)}};
    if (count == 1) {
        serve(descriptor, address);
        return 0;
    }
    address.sin_port = htons((uint16_t)strtoul(words[1], NULL, 10));
    MUST(connect(descriptor, (struct sockaddr *)&address, sizeof address) == 0);
    take_peer(descriptor);
    worker_serve((struct verb[]){
        {"call", time_echo},
        {"prepare", prepare},
        {"write", time_write_all},
        {"read", time_read_all},
        {0},
    });
}
