/* One packet on a map socket, and at most one descriptor with it. */
#pragma once

#include <sys/types.h>
#include <sys/un.h>

#include "common/base.h"

enum { MAP_PROTOCOL_VERSION = 1, TICKET_BYTES = 32, MAX_PACKET_BYTES = 4096 };

/* The map socket that goes with a gRPC socket. False if the path would be too long. */
bool packet_address(const char *grpc_path, struct sockaddr_un *out);

/* Neither waits; both fail with errno. A descriptor of -1 is none. */
bool packet_send(int socket, const void *bytes, size_t size, int descriptor);
/* Returns the size: 0 if the peer has gone, -1 on failure. A packet or descriptors that did not all
 * arrive fail with EMSGSIZE or EMFILE. The caller closes the descriptor. */
ssize_t packet_receive(int socket, uint8_t bytes[MAX_PACKET_BYTES], int *out_descriptor);
/* Gives a copy of the descriptor that comes with the next bytes, and leaves those in the socket. -1
 * if there is none, or this process cannot have it. */
int packet_peek_descriptor(int socket);

/* The peer can send no more. False if it has already sent something that was not received. */
bool packet_end_input(int socket);
