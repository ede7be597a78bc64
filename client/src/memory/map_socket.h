/* Trading a ticket for a descriptor on a server's map socket. Call it without the lock. */
#pragma once

#include "client/src/base/state.h"

/* NOT_MAPPABLE unless the server is on this host. */
gpupool_error *map_socket_require_local(const struct server *server);

struct map_answer {
    int connection;
    int descriptor; /* Or -1. */
    PbMapResponse *reply;
};

/* Gets a ticket, and hands it in with the descriptor, if that is not -1. After a success, the
 * caller clears the answer. To keep the connection, it first sets that field to -1. */
gpupool_error *map_socket_call(struct server *server, const PbCreateMapTicketRequest *request,
                               int descriptor, struct map_answer *out);
void map_answer_clear(struct map_answer *answer);
