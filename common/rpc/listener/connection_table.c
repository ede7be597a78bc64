#include "common/rpc/listener/connection_table.h"

#include <stdlib.h>
#include <sys/socket.h>

/* With the protocol's limit on each one's bytes, this bounds the memory that the strangers cost. */
enum { MAX_STRANGERS = 256 };
enum { MAX_PENDING = 8192 };
/* Connections that were shed, and that their owners have yet to close. */
enum { MAX_CLOSING = 64 };
/* However few descriptors there are: enough for one client and a health probe. */
enum { MIN_ROOM = 4 };

/* A connection is young for this long after it joins a group, and only so many strangers may
 * be young at once. A real client soon shows its tenant and so makes room for the next, while a
 * flood of connections that show none is served slowly. */
#define YOUNG_FOR (200 * MILLISECOND)
enum { MAX_YOUNG = 64, MAX_YOUNG_PER_ORIGIN = 32 };

/* After this long without a call, a connection is shed for a new one of its own tenant. */
#define IDLE_AFTER (30 * SECOND)

void connection_table_init(struct connection_table *table, const struct rpc_server_config *config,
                           size_t descriptors_if_trusted)
{
    *table = (struct connection_table){.config = config,
                                       .descriptors_if_trusted = descriptors_if_trusted};
    uv_mutex_init(&table->lock);
    uv_cond_init(&table->all_closed);
    TAILQ_INIT(&table->pending.connections);
    TAILQ_INIT(&table->strangers.connections);
}

static bool is_unused(const struct connection_group *group)
{
    const struct load *load = &group->load;
    return !group->count && !load->held_bytes && !load->transient_bytes && !load->queued_calls;
}

void connection_table_destroy(struct connection_table *table)
{
    INVARIANT(table->open_count == 0 && table->tenant_connection_count == 0);
    INVARIANT(is_unused(&table->pending) && is_unused(&table->strangers));
    while (!SLIST_EMPTY(&table->tenants)) {
        struct connection_group *group = SLIST_FIRST(&table->tenants);
        INVARIANT(is_unused(group));
        SLIST_REMOVE_HEAD(&table->tenants, in_table);
        free(group);
    }
    uv_cond_destroy(&table->all_closed);
    uv_mutex_destroy(&table->lock);
}

/* ---- Groups ---- */

static void join_group(struct connection_table *table, struct connection *connection,
                       struct connection_group *group)
{
    INVARIANT(holds_mutex(&table->lock) && !connection->is_listed);
    connection->group = group;
    connection->since = monotonic_ns();
    connection->is_listed = true;
    TAILQ_INSERT_TAIL(&group->connections, connection, in_group);
    group->count++;
    group->count_by_origin[connection->origin]++;
    if (group->tenant)
        table->tenant_connection_count++;
}

static void leave_group(struct connection_table *table, struct connection *connection)
{
    INVARIANT(holds_mutex(&table->lock));
    struct connection_group *group = connection->group;
    if (!connection->is_listed)
        return;
    connection->is_listed = false;
    TAILQ_REMOVE(&group->connections, connection, in_group);
    SUBTRACT(group->count, 1);
    SUBTRACT(group->count_by_origin[connection->origin], 1);
    if (group->tenant)
        SUBTRACT(table->tenant_connection_count, 1);
}

/* It becomes the group's newest, even if it was in that group already. */
static void move_to_group(struct connection_table *table, struct connection *connection,
                          struct connection_group *group)
{
    INVARIANT(connection->is_listed);
    leave_group(table, connection);
    join_group(table, connection, group);
}

/* Makes the group if the tenant has none. NULL without memory. */
static struct connection_group *group_of(struct connection_table *table, void *tenant)
{
    if (!tenant)
        return &table->strangers;
    struct connection_group *group;
    SLIST_FOREACH (group, &table->tenants, in_table)
        if (group->tenant == tenant)
            return group;
    group = calloc(1, sizeof *group);
    if (!group)
        return NULL;
    group->tenant = tenant;
    TAILQ_INIT(&group->connections);
    SLIST_INSERT_HEAD(&table->tenants, group, in_table);
    return group;
}

void connection_table_hang_up(struct connection_table *table, struct connection *connection)
{
    leave_group(table, connection);
    shutdown(connection->fd, SHUT_RDWR);
}

void connection_table_shed(struct connection_table *table, struct connection *connection,
                           const char *reason)
{
    INVARIANT(connection->is_listed);
    table->config->connections->shed++;
    table->config->report_connection("connection_shed", reason, connection->peer);
    connection_table_hang_up(table, connection);
}

/* ---- How many there are, and may be ---- */

static size_t room_for_all(const struct connection_table *table)
{
    size_t each =
        table->distrusts_peers ? DESCRIPTORS_PER_CONNECTION : table->descriptors_if_trusted;
    return max_u64(table->descriptor_room / each, MIN_ROOM);
}

/* Up to a quarter is kept for the strangers, since every tenant's connection starts as one. */
static size_t room_for_tenants(const struct connection_table *table)
{
    size_t all = room_for_all(table);
    return all - min_u64((all + 3) / 4, MAX_STRANGERS);
}

static size_t count_without_tenant(const struct connection_table *table)
{
    return table->pending.count + table->strangers.count;
}

static size_t count_listed(const struct connection_table *table)
{
    size_t count = count_without_tenant(table) + table->tenant_connection_count;
    INVARIANT(holds_mutex(&table->lock) && count <= table->open_count);
    return count;
}

/* ---- Which connection without a tenant to shed ---- */

static bool is_young(const struct connection *connection)
{
    return monotonic_ns() - connection->since < YOUNG_FOR;
}

static struct connection *oldest_of_origin(const struct connection_group *group, unsigned origin)
{
    if (group->count_by_origin[origin] == 0)
        return NULL;
    struct connection *connection = TAILQ_FIRST(&group->connections);
    while (connection && connection->origin != origin)
        connection = TAILQ_NEXT(connection, in_group);
    INVARIANT(connection);
    return connection;
}

/* NULL if the group is empty. */
static struct connection *oldest_of_busiest_origin(const struct connection_group *group)
{
    size_t most = 0;
    for (size_t i = 0; i < ORIGIN_COUNT; i++)
        most = max_u64(most, group->count_by_origin[i]);
    struct connection *connection = TAILQ_FIRST(&group->connections);
    while (connection && group->count_by_origin[connection->origin] < most)
        connection = TAILQ_NEXT(connection, in_group);
    return connection;
}

/* How many without a tenant have the same origin as `connection`, which may be NULL. */
static size_t count_of_same_origin(const struct connection_table *table,
                                   const struct connection *connection)
{
    if (!connection)
        return 0;
    return table->pending.count_by_origin[connection->origin] +
           table->strangers.count_by_origin[connection->origin];
}

/* An old connection of the origin that has the most. A young one is spared, unless its origin has
 * over a quarter of all those without a tenant. NULL if all are spared. */
static struct connection *choose_victim_without_tenant(const struct connection_table *table)
{
    INVARIANT(holds_mutex(&table->lock));
    struct connection *pending = oldest_of_busiest_origin(&table->pending);
    if (table->pending.count >= MAX_PENDING)
        return pending;
    struct connection *busiest = oldest_of_busiest_origin(&table->strangers);
    if (count_of_same_origin(table, pending) > count_of_same_origin(table, busiest))
        busiest = pending;
    if (!busiest)
        return NULL;

    /* One that has had its turn and shown no tenant goes before one that still waits. */
    pending = oldest_of_origin(&table->pending, busiest->origin);
    struct connection *victim = oldest_of_origin(&table->strangers, busiest->origin);
    if (pending && (!victim || is_young(victim)))
        victim = pending;

    size_t count = count_of_same_origin(table, busiest);
    bool is_flood = count > 2 && 4 * count > count_without_tenant(table);
    if (!victim || (is_young(victim) && !is_flood))
        return NULL;
    return victim;
}

static void shed_one_without_tenant(struct connection_table *table)
{
    struct connection *victim = choose_victim_without_tenant(table);
    if (victim)
        connection_table_shed(table, victim, "no_identity");
}

static void shed_one_stranger(struct connection_table *table)
{
    struct connection *victim = oldest_of_busiest_origin(&table->strangers);
    if (is_young(victim))
        victim = TAILQ_FIRST(&table->strangers.connections);
    connection_table_shed(table, victim, "no_identity");
}

/* ---- Which tenant's connection to shed ---- */

static struct connection *longest_idle(const struct connection_group *group)
{
    struct connection *connection = TAILQ_FIRST(&group->connections);
    while (connection && connection->call_count > 0)
        connection = TAILQ_NEXT(connection, in_group);
    return connection;
}

/* Some tenant must have a connection. */
static const struct connection_group *largest_tenant_group(const struct connection_table *table)
{
    INVARIANT(holds_mutex(&table->lock) && table->tenant_connection_count > 0);
    const struct connection_group *largest = SLIST_FIRST(&table->tenants), *group;
    SLIST_FOREACH (group, &table->tenants, in_table)
        if (group->count > largest->count)
            largest = group;
    return largest;
}

/* A direct connection gives way to any other, since its client can use gRPC instead. NULL if the
 * group has none. */
static struct connection *spare_of(const struct connection_group *group)
{
    struct connection *connection, *busy = NULL;
    TAILQ_FOREACH (connection, &group->connections, in_group) {
        if (connection->is_direct && connection->call_count == 0)
            return connection;
        if (connection->is_direct && !busy)
            busy = connection;
    }
    return busy;
}

static struct connection *least_needed(const struct connection_group *group)
{
    struct connection *chosen = spare_of(group);
    if (!chosen)
        chosen = longest_idle(group);
    return chosen ? chosen : TAILQ_FIRST(&group->connections);
}

/* The connection that must go so that `own` can have one more, or NULL if `own` has its share. */
static struct connection *choose_victim_for(const struct connection_table *table,
                                            const struct connection_group *own)
{
    const struct connection_group *largest = largest_tenant_group(table);
    if (own->count == 0 || largest->count > own->count + 1)
        return least_needed(largest);
    struct connection *idle = longest_idle(own);
    if (idle && monotonic_ns() - idle->since > IDLE_AFTER)
        return idle;
    return spare_of(own);
}

static gpupool_error *make_room_for_tenant(struct connection_table *table,
                                           const struct connection_group *group)
{
    if (table->tenant_connection_count < room_for_tenants(table))
        return NULL;
    struct connection *victim = choose_victim_for(table, group);
    if (!victim)
        return error_new(STATUS_LIMIT_EXCEEDED,
                         "this tenant has %zu connections, which is its share; close some, or "
                         "raise the daemon's ulimit -n",
                         group->count);
    connection_table_shed(table, victim, "over_share");
    return NULL;
}

gpupool_error *connection_table_assign(struct connection_table *table,
                                       struct connection *connection, void *tenant)
{
    INVARIANT(holds_mutex(&table->lock));
    void *former_tenant = connection->group->tenant;
    if (!connection->is_listed || (!tenant && !former_tenant))
        return NULL;
    /* A proxy's connection can carry several tenants' calls. It stays put while any is open. */
    struct connection_group *group = connection->group;
    if (tenant != former_tenant && (!former_tenant || connection->call_count == 0))
        group = group_of(table, tenant);
    if (!group)
        return error_no_memory();
    if (!former_tenant)
        TRY(make_room_for_tenant(table, group));
    move_to_group(table, connection, group);
    return NULL;
}

bool connection_table_assign_spare(struct connection_table *table, struct connection *connection,
                                   void *tenant)
{
    INVARIANT(connection->is_direct && tenant && !connection->group->tenant);
    uv_mutex_lock(&table->lock);
    struct connection_group *group = NULL;
    if (connection->is_listed && table->tenant_connection_count < room_for_tenants(table))
        group = group_of(table, tenant);
    if (group)
        move_to_group(table, connection, group);
    uv_mutex_unlock(&table->lock);
    return group != NULL;
}

void connection_table_note_use(struct connection_table *table, struct connection *connection)
{
    uv_mutex_lock(&table->lock);
    if (connection->is_listed)
        move_to_group(table, connection, connection->group);
    uv_mutex_unlock(&table->lock);
}

/* ---- Accepting ---- */

bool connection_table_make_room(struct connection_table *table)
{
    uv_mutex_lock(&table->lock);
    size_t room = room_for_all(table), listed = count_listed(table);
    /* A connection that was shed keeps its descriptors for a moment. A pending one uses fewer than
     * it is counted for, so some of the former can be afforded. */
    size_t affordable = min_u64(table->pending.count / 2, MAX_CLOSING);
    bool has_few_closing = table->open_count <= max_u64(room, listed) + affordable;
    if (has_few_closing && (listed >= room || table->pending.count >= MAX_PENDING)) {
        /* Tenants have too many only once the limit on descriptors has been lowered. */
        if (table->tenant_connection_count > room_for_tenants(table))
            connection_table_shed(table, least_needed(largest_tenant_group(table)), "over_share");
        else
            shed_one_without_tenant(table);
    }
    bool has_room = has_few_closing && count_listed(table) < room;
    uv_mutex_unlock(&table->lock);
    return has_room;
}

void connection_table_free_a_descriptor(struct connection_table *table)
{
    uv_mutex_lock(&table->lock);
    shed_one_without_tenant(table);
    uv_mutex_unlock(&table->lock);
}

void connection_table_add(struct connection_table *table, struct connection *connection)
{
    uv_mutex_lock(&table->lock);
    join_group(table, connection, &table->pending);
    table->open_count++;
    table->config->connections->open++;
    uv_mutex_unlock(&table->lock);
}

/* ---- Whose turn it is ---- */

/* Counts the young among the strangers by their origin, and gives their total. */
static size_t count_young(const struct connection_table *table, size_t by_origin[ORIGIN_COUNT])
{
    size_t total = 0;
    const struct connection *connection =
        TAILQ_LAST(&table->strangers.connections, connection_list);
    while (connection && is_young(connection)) {
        by_origin[connection->origin]++;
        total++;
        connection = TAILQ_PREV(connection, connection_list, in_group);
    }
    return total;
}

/* The newest of the origin that has the fewest young connections, if one more may be young. */
static struct connection *choose_fairly(const struct connection_table *table,
                                        const struct connection_list *ready)
{
    size_t young[ORIGIN_COUNT] = {0};
    if (table->open_count > count_listed(table) + MAX_CLOSING ||
        count_young(table, young) >= MAX_YOUNG)
        return NULL;
    size_t fewest = MAX_YOUNG_PER_ORIGIN;
    struct connection *chosen = NULL;
    for (struct connection *connection = TAILQ_LAST(ready, connection_list);
         connection && fewest > 0; connection = TAILQ_PREV(connection, connection_list, in_ready)) {
        if (connection->is_listed && young[connection->origin] < fewest) {
            fewest = young[connection->origin];
            chosen = connection;
        }
    }
    return chosen;
}

struct connection *connection_table_choose_next(struct connection_table *table,
                                                const struct connection_list *ready)
{
    uv_mutex_lock(&table->lock);
    struct connection *next = TAILQ_FIRST(ready);
    if (table->distrusts_peers) {
        next = choose_fairly(table, ready);
        if (next && table->strangers.count >= MAX_STRANGERS)
            shed_one_stranger(table);
    }
    if (next && !next->is_listed)
        next = NULL;
    if (next) {
        INVARIANT(next->group == &table->pending);
        move_to_group(table, next, &table->strangers);
    }
    uv_mutex_unlock(&table->lock);
    return next;
}

/* ---- Closing ---- */

void connection_table_close(struct connection_table *table, struct connection *connection)
{
    uv_mutex_lock(&table->lock);
    leave_group(table, connection);
    uv_mutex_unlock(&table->lock);

    connection_close_socket(connection);

    uv_mutex_lock(&table->lock);
    SUBTRACT(table->config->connections->open, 1);
    SUBTRACT(table->open_count, 1);
    if (table->open_count == 0)
        uv_cond_broadcast(&table->all_closed);
    uv_mutex_unlock(&table->lock);
}

void connection_table_wait_until_empty(struct connection_table *table, uint64_t timeout)
{
    uint64_t deadline = monotonic_ns() + timeout;
    uv_mutex_lock(&table->lock);
    while (table->open_count > 0 && monotonic_ns() < deadline)
        uv_cond_timedwait(&table->all_closed, &table->lock,
                          subtract_floor(deadline, monotonic_ns()));
    uv_mutex_unlock(&table->lock);
}
