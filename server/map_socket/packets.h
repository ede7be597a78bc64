/* The one request and the one answer on a connection to a map socket. */
#pragma once

#include "server/node/mappings.h"

/* Claims the ticket that the request has. */
gpupool_error *map_request_read(struct redemption *redemption, struct node *node,
                                const uint8_t *packet, size_t size);

/* Sends the error, which it takes, or else the result. False if the client did not get it. */
bool map_answer_send(struct redemption *redemption, int socket, gpupool_error *error);
