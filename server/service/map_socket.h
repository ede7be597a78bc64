/* The map sockets, on a thread of their own. proto/gpupool/v1/map.proto has the protocol.
 *
 * A connection stands for one mapping. The kernel closes it when the last process that could still
 * reach the memory has gone, forked children included, so nothing here depends on a pid. */
#pragma once

#include "server/service/service.h"
#include "server/service/tickets.h"

/* *sockets is NULL at first. */
gpupool_error *map_sockets_listen(struct map_sockets **sockets, struct service *service,
                                  const struct sockaddr_un *address, gid_t group);
/* The rest take NULL. */
gpupool_error *map_sockets_issue(struct map_sockets *sockets, const struct ticket *wanted,
                                 uint8_t out[TICKET_BYTES], const char **out_path);
/* Ends the mappings whose connections have closed. A client closes one before it frees the memory,
 * and after this that free leaves no orphan, however briefly. No device may be locked. */
void map_sockets_sweep(struct map_sockets *sockets);
/* Removes the sockets and forgets all mappings. Their processes keep the memory. */
void map_sockets_close(struct map_sockets *sockets);
