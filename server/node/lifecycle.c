#include "server/node/lifecycle.h"

#include "common/random.h"
#include "common/text.h"
#include "server/base/clock.h"
#include "server/node/dedup.h"
#include "server/node/drain.h"
#include "server/node/watchers.h"

void node_init(struct node *node, struct access *access, const char *name)
{
    *node = (struct node){.access = access, .instance_id = random_u64() % (MAX_ID - 1) + 1};
    text_copy(node->name, sizeof node->name, name);
    session_table_init(&node->sessions);
    tickets_init(&node->tickets);
    name_waiters_init(&node->name_waiters);
    uv_mutex_init(&node->dedup_lock);
    uv_mutex_init(&node->watchers_lock);
}

void node_add_device(struct node *node, struct device *device)
{
    for (size_t slot = 0; slot < ID_SLOTS; slot++)
        if (node->device_count == 0 || slot == device->config.id_slot)
            node->by_id_slot[slot] = device;
    node->devices[node->device_count++] = device;
}

static gpupool_error *find_tenant(void *state, const char *name, bool is_needed,
                                  struct tenant **out)
{
    const struct node *node = state;
    return access_restore_tenant(node->access, name, is_needed, out);
}

static gpupool_error *remember(void *state, const struct call_key *key, enum status status,
                               struct iovec answer)
{
    return dedup_restore(state, key, status, answer);
}

struct tenant_hooks node_tenant_hooks(struct node *node)
{
    return (struct tenant_hooks){node, find_tenant, remember};
}

void node_tick(struct node *node)
{
    uint64_t now = lease_clock_now();
    dedup_expire(node, now);
    session_table_expire(&node->sessions, now);
    tickets_expire(&node->tickets, now);
    name_waiters_retry(&node->name_waiters);
    watchers_update(node);
}

void node_begin_stop(struct node *node)
{
    node_begin_drain(node);
    node->is_stopping = true;
    name_waiters_retry(&node->name_waiters);
    name_waiters_settle(&node->name_waiters);
    watchers_update(node);
}

void node_destroy(struct node *node)
{
    INVARIANT(node->is_stopping);
    INVARIANT(LIST_EMPTY(&node->watchers));
    name_waiters_destroy(&node->name_waiters);
    tickets_destroy(&node->tickets);
    while (node->device_count)
        device_close(node->devices[--node->device_count]);
    dedup_expire(node, UINT64_MAX);
    session_table_destroy(&node->sessions);
    uv_mutex_destroy(&node->dedup_lock);
    uv_mutex_destroy(&node->watchers_lock);
}
