/* Keeps the ranking true. From the first batch on, a thread looks up the dns: names and probes each
 * server for its devices: now and then if it is up, and often if it is down. Each has a schedule of
 * its own, so one that hangs holds up no other. Batches never wait for it, after its first round.
 *
 * Call all of this without the client's lock, which guards the struct. */
#pragma once

#include "client/src/cache/ranking.h"

struct survey {
    gpupool_client *client;
    struct member_list members;
    struct ranking *ranking; /* NULL if the members have changed since one was made. */

    pthread_t thread;
    pthread_cond_t wake, became_ready;
    bool is_started;
    bool is_ready; /* Each server has answered or failed once. */
    uint64_t servers_version, looked_up_at;
};

void survey_init(struct survey *survey, gpupool_client *client);
/* For a client that is closing, once no batch is left. */
void survey_destroy(struct survey *survey);

/* It fails if a server refuses the client. The flag, which may be NULL, ends any wait. */
gpupool_error *survey_take_ranking(struct survey *survey, const _Atomic bool *is_cancelled,
                                   struct ranking **out);
void survey_give_ranking(struct survey *survey, struct ranking *ranking);

/* For a call that got no answer. The member is out of the ranking until a probe succeeds. */
void survey_note_down(struct survey *survey, struct member *member, bool has_timed_out);
/* For any other sign that its devices may have changed. It is probed soon. */
void survey_note_doubt(struct survey *survey, struct member *member);

/* Whether it is the client's own credentials that are at fault. */
static inline bool error_is_refusal(const gpupool_error *error)
{
    return error_is(error, STATUS_UNAUTHENTICATED) || error_is(error, STATUS_PERMISSION_DENIED);
}
