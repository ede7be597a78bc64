#include "client/src/calls/changes.h"

#include <stdlib.h>
#include <string.h>

#include "client/src/base/background.h"

/* Returns the storage that is left. */
static uint64_t *copy_ids(struct ids *ids, uint64_t *storage)
{
    if (ids->count)
        memcpy(storage, ids->items, ids->count * sizeof *storage);
    ids->items = storage;
    ids_sort(*ids);
    return storage + ids->count;
}

gpupool_error *change_begin(struct server *server, const struct targets *targets,
                            struct change **out)
{
    INVARIANT(client_is_locked(server->client));
    size_t id_count = targets->leases.count + targets->allocations.count;
    size_t name_bytes = 0;
    if (targets->name)
        name_bytes = strlen(targets->name) + 1;
    struct change *change = malloc(sizeof *change + id_count * sizeof(uint64_t) + name_bytes);
    if (!change)
        return error_no_memory();
    *change = (struct change){
        .targets = *targets, .is_running = true, .is_owed = effect_gives_up(targets->effect)};
    uint64_t *rest = copy_ids(&change->targets.leases, change->storage);
    rest = copy_ids(&change->targets.allocations, rest);
    if (targets->name)
        change->targets.name = memcpy(rest, targets->name, name_bytes);
    TAILQ_INSERT_TAIL(&server->changes, change, in_server);
    *out = change;
    return NULL;
}

static void drop(struct server *server, struct change *change)
{
    INVARIANT(client_is_locked(server->client));
    if (targets_include_frees(&change->targets))
        server->ended_frees++;
    TAILQ_REMOVE(&server->changes, change, in_server);
    free(change);
}

void change_leave(struct server *server, struct change *change)
{
    INVARIANT(client_is_locked(server->client));
    change->is_running = false;
    change->is_left_over = true;
    if (change_can_be_fenced(change) || change->is_owed)
        background_wake(&server->cleanup_thread);
    else if (!change->is_in_doubt || !effect_can_undo(change->targets.effect))
        drop(server, change);
    pthread_cond_broadcast(&server->changes_progressed);
}

static bool has_only_lease(const struct change *change, uint64_t lease_id)
{
    struct ids leases = change->targets.leases;
    return leases.count && leases.items[0] == lease_id &&
           leases.items[leases.count - 1] == lease_id;
}

/* Nothing that comes late can act through a lease that has ended, and nothing is owed for it. */
static void drop_those_of_lease(struct server *server, uint64_t lease_id)
{
    for (struct change *change = TAILQ_FIRST(&server->changes), *next; change; change = next) {
        next = TAILQ_NEXT(change, in_server);
        if (!change->is_running && !change_can_be_fenced(change) &&
            has_only_lease(change, lease_id))
            drop(server, change);
    }
}

void change_note_success(struct server *server, struct change *change)
{
    /* Otherwise a release would drop itself. */
    INVARIANT(change->is_running || change_can_be_fenced(change));
    change->is_owed = false;
    if (change->targets.effect == EFFECT_RELEASE)
        drop_those_of_lease(server, change->targets.leases.items[0]);
}

struct change *changes_find_doubt(const struct server *server, struct session session)
{
    INVARIANT(client_is_locked(server->client));
    struct change *change;
    TAILQ_FOREACH (change, &server->changes, in_server)
        if (change->is_in_doubt && !change->is_running && change->session.id == session.id &&
            change->session.epoch == session.epoch)
            return change;
    return NULL;
}

static bool lets_go(const struct targets *targets)
{
    return effect_gives_up(targets->effect) || targets_include_frees(targets);
}

static bool holds_up(const struct change *earlier, const struct targets *later)
{
    bool is_in_the_way;
    if (lets_go(&earlier->targets) && lets_go(later))
        is_in_the_way = false; /* They come to the same in either order. */
    else if (earlier->is_running)
        is_in_the_way = lets_go(&earlier->targets); /* Its pointers are gone already. */
    else if (change_can_be_fenced(earlier) || earlier->is_owed)
        is_in_the_way = true;
    else
        is_in_the_way = effect_could_undo(earlier->targets.effect, later->effect);
    return is_in_the_way && targets_overlap(&earlier->targets, later);
}

struct change *changes_first_in_the_way(const struct server *server, const struct targets *later)
{
    INVARIANT(client_is_locked(server->client));
    struct change *change;
    TAILQ_FOREACH (change, &server->changes, in_server)
        if (holds_up(change, later))
            return change;
    return NULL;
}

struct change *changes_first_keeping_room(const struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    struct change *change;
    TAILQ_FOREACH (change, &server->changes, in_server) {
        bool may_have_created =
            change_can_be_fenced(change) && effect_creates(change->targets.effect);
        if (change->is_left_over && (change->is_owed || may_have_created))
            return change;
    }
    return NULL;
}

struct change *changes_first_to_clean_up(const struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    struct change *change;
    TAILQ_FOREACH (change, &server->changes, in_server)
        if (!change->is_running && (change_can_be_fenced(change) || change->is_owed))
            return change;
    return NULL;
}

void changes_move_to_end(struct server *server, struct change *change)
{
    INVARIANT(client_is_locked(server->client));
    TAILQ_REMOVE(&server->changes, change, in_server);
    TAILQ_INSERT_TAIL(&server->changes, change, in_server);
}

void changes_drop_old_doubts(struct server *server)
{
    INVARIANT(client_is_locked(server->client));
    for (struct change *change = TAILQ_FIRST(&server->changes), *next; change; change = next) {
        next = TAILQ_NEXT(change, in_server);
        if (change->is_running || change_can_be_fenced(change))
            continue;
        change->is_in_doubt = false;
        if (!change->is_owed)
            drop(server, change);
    }
}

void changes_drop_all(struct server *server)
{
    for (struct change *change = TAILQ_FIRST(&server->changes), *next; change; change = next) {
        next = TAILQ_NEXT(change, in_server);
        INVARIANT(!change->is_running);
        drop(server, change);
    }
}
