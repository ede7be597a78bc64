/* Valkey's side, as a worker on a plain socket: bench_valkey PORT. A call is PING, a write is SET
 * and a read is GET, of a key that is this process's own. */
#include <stdio.h>
#include <string.h>
#include <unistd.h>

#include "tests/bench/programs/contender.h"
#include "tests/bench/programs/sockets.h"

enum { LINE_BYTES = 64 };

static int peer;
static char key[LINE_BYTES / 2], line_end[] = "\r\n";

static void expect(const char *text)
{
    char got[LINE_BYTES];
    MUST(receive_all(peer, got, strlen(text)) && memcmp(got, text, strlen(text)) == 0);
}

static void ping(void)
{
    static const char command[] = "*1\r\n$4\r\nPING\r\n";
    MUST(send_all(peer, command, strlen(command)));
    expect("+PONG\r\n");
}

static void set(void)
{
    char command[2 * LINE_BYTES];
    int length = snprintf(command, sizeof command, "*3\r\n$3\r\nSET\r\n%s$%zu\r\n", key, host.size);
    struct iovec parts[] = {{command, (size_t)length}, {host.bytes, host.size}, {line_end, 2}};
    MUST(send_parts(peer, parts, COUNT_OF(parts)));
    expect("+OK\r\n");
}

/* The reply's length is known, so the value goes straight to its place in one system call. */
static void get(void)
{
    char command[LINE_BYTES], expected[LINE_BYTES], heading[LINE_BYTES], ending[2];
    MUST(snprintf(command, sizeof command, "*2\r\n$3\r\nGET\r\n%s", key) > 0);
    size_t length = (size_t)snprintf(expected, sizeof expected, "$%zu\r\n", host.size);
    struct iovec parts[] = {{heading, length}, {host.bytes, host.size}, {ending, sizeof ending}};
    MUST(send_all(peer, command, strlen(command)));
    size_t got = receive_some(peer, parts, COUNT_OF(parts));
    MUST(got >= length && memcmp(heading, expected, length) == 0);
    for (size_t i = 0; i < COUNT_OF(parts); i++) {
        size_t filled = min_u64(got, parts[i].iov_len);
        got -= filled;
        MUST(receive_all(peer, (char *)parts[i].iov_base + filled, parts[i].iov_len - filled));
    }
}

int main(int count, char **words)
{
    MUST(count == 2);
    peer = connect_to(words[1]);
    MUST(snprintf(key, sizeof key, "$10\r\n%010d\r\n", getpid()) > 0);
    contender_serve((struct contender){NULL, ping, set, get}, NULL);
}
