#include "client/src/memory/parts.h"

#include <sched.h>
#include <stdatomic.h>

#include "client/src/calls/transport/channels.h"
#include "common/signals.h"

/* A smaller part would not repay the start of its thread. */
#define MIN_PART_BYTES (4 * MIB)

static size_t count_cpus(void)
{
    cpu_set_t cpus;
    if (sched_getaffinity(0, sizeof cpus, &cpus) != 0)
        return CPU_SETSIZE; /* The machine has more than the set can hold. */
    return (size_t)CPU_COUNT(&cpus);
}

size_t parts_count_for(gpupool_transport transport, uint64_t size_bytes)
{
    size_t most = min_u64(size_bytes / MIN_PART_BYTES, MAX_PARTS);
    if (most <= 1)
        return 1;
    switch (transport) {
    case GPUPOOL_TRANSPORT_DIRECT:
        return min_u64(most, count_cpus());
    case GPUPOOL_TRANSPORT_SHARED_MEMORY:
        /* Each part keeps a CPU busy at the daemon's end too. */
        return min_u64(most, max_u64(count_cpus() / 2, 1));
    default:
        return 1;
    }
}

size_t parts_choose_count(struct server *server, uint64_t size_bytes)
{
    if (size_bytes < 2 * MIN_PART_BYTES)
        return 1;
    return parts_count_for(channels_find_transport(server), size_bytes);
}

struct remote_range part_of(struct remote_range whole, const struct part *part)
{
    uint64_t share = whole.size_bytes / part->count;
    if (share > PIECE_BYTES)
        share = round_down(share, PIECE_BYTES);
    uint64_t start = part->index * share;
    INVARIANT(share > 0);
    whole.offset += start;
    whole.size_bytes = part->index + 1 == part->count ? whole.size_bytes - start : share;
    if (whole.host)
        whole.host += start;
    return whole;
}

struct team {
    gpupool_error *(*run)(const struct part *part, void *state);
    void *state;
    _Atomic bool has_failed;
    gpupool_error *error; /* For the part that sets has_failed. */
};

struct member {
    struct team *team;
    struct part part;
    pthread_t thread;
    bool has_thread;
};

static void *run_part(void *argument)
{
    struct member *member = argument;
    struct team *team = member->team;
    if (team->has_failed)
        return NULL;
    gpupool_error *error = team->run(&member->part, team->state);
    if (error && !atomic_exchange(&team->has_failed, true))
        team->error = error;
    else
        error_free(error);
    return NULL;
}

gpupool_error *parts_run(size_t count, gpupool_error *(*run)(const struct part *part, void *state),
                         void *state)
{
    INVARIANT(count >= 1 && count <= MAX_PARTS);
    struct team team = {.run = run, .state = state};
    struct member members[MAX_PARTS];
    for (size_t i = 0; i < count; i++) {
        members[i] = (struct member){.team = &team, .part = {i, count, &team.has_failed}};
        if (i == 0)
            continue;
        sigset_t previous = signals_block_all();
        members[i].has_thread =
            pthread_create(&members[i].thread, NULL, run_part, &members[i]) == 0;
        signals_restore(&previous);
    }
    /* The calling thread does the first part, and any that got no thread. */
    for (size_t i = 0; i < count; i++)
        if (!members[i].has_thread)
            (void)run_part(&members[i]);
    for (size_t i = 0; i < count; i++)
        if (members[i].has_thread)
            pthread_join(members[i].thread, NULL);
    return team.error;
}
