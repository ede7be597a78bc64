/* The map sockets, on a thread of their own. proto/gpupool/v1/map.proto has the protocol.
 *
 * A connection stands for one mapping. The kernel closes it when the last process that could still
 * reach the memory has gone, forked children included, so nothing here depends on a pid. */
#pragma once

#include "server/node/node.h"

struct map_sockets;

/* Before any call arrives. *sockets is NULL at first, and then it registers with the node. The
 * socket is non-blocking and listens. It and its path stay the caller's. */
gpupool_error *map_sockets_listen(struct map_sockets **sockets, struct node *node, int fd,
                                  const char *path);

/* After those: watches the mappings from before a restart, even if nothing listens. */
gpupool_error *map_sockets_resume(struct map_sockets **sockets, struct node *node);

/* The rest take NULL. */

/* dup3 may put another socket in a listener's place at any time. It is served after this call. */
void map_sockets_rewatch(struct map_sockets *sockets);
/* Stops accepting and forgets all mappings. Their processes keep the memory. */
void map_sockets_close(struct map_sockets *sockets);
