/* TCP sockets on loopback, with TCP_NODELAY. Any failure ends the process. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/uio.h>

/* On a free port, which it prints for the script. */
int listen_and_tell(void);
int accept_from(int listener);
int connect_to(const char *port);
/* From now on, the functions below spin on that socket instead of sleeping. */
void never_block(int peer);

/* In one system call, if the socket takes them. False if the peer has gone. */
bool send_parts(int peer, struct iovec *parts, size_t count);
bool send_all(int peer, const void *bytes, size_t size);
/* Whatever has arrived, once anything has. 0 at the stream's end. */
size_t receive_some(int peer, struct iovec *parts, size_t count);
/* False at the stream's end. */
bool receive_all(int peer, void *bytes, size_t size);
