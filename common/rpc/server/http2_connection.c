#include "common/rpc/server/http2_connection.h"

#include <errno.h>
#include <fcntl.h>
#include <stdlib.h>
#include <sys/eventfd.h>
#include <sys/socket.h>
#include <unistd.h>

#include "common/random.h"

/* gRPC's buffers grow with what it finds to read, so it finds little until the peer is known. */
enum { STRANGER_PAIR_BUFFER_BYTES = 4 * KIB };

/* A relayed connection's key is random, with this bit set. Any other's is gRPC's descriptor. */
#define RELAYED_KEY_BIT (UINT64_C(1) << 63)
#define NO_KEY UINT32_MAX

/* ---- Keys ---- */

static int compare_keys(const struct http2_connection *a, const struct http2_connection *b)
{
    return compare_u64(a->key, b->key);
}

TREE_DEFINE(key_tree, http2_connection, in_keys, compare_keys)

static struct http2_connection *find_by_key(const struct http2_connections *all, uint64_t key)
{
    INVARIANT(holds_mutex(&all->table->lock));
    return RB_FIND(key_tree, &all->by_key, &(struct http2_connection){.key = key});
}

static void remove_key(struct http2_connection *http2)
{
    INVARIANT(holds_mutex(&http2->all->table->lock));
    if (http2->can_be_found)
        RB_REMOVE(key_tree, &http2->all->by_key, http2);
    http2->can_be_found = false;
}

/* False if another connection has drawn the same key. */
static bool add_key(struct http2_connection *http2, int grpc_fd)
{
    struct http2_connections *all = http2->all;
    http2->key = (uint64_t)grpc_fd;
    if (!http2->is_handed_over)
        http2->key = random_u64() | RELAYED_KEY_BIT;
    http2->frames.key = http2->key;

    uv_mutex_lock(&all->table->lock);
    /* gRPC closes its descriptor before the relay learns of that, so the number may still be the
     * key of an earlier connection. */
    struct http2_connection *earlier = find_by_key(all, (uint64_t)grpc_fd);
    if (earlier)
        remove_key(earlier);
    bool is_added = RB_INSERT(key_tree, &all->by_key, http2) == NULL;
    http2->can_be_found = is_added;
    uv_mutex_unlock(&all->table->lock);
    return is_added;
}

/* ---- Opening and closing ---- */

/* The descriptor for gRPC, or -1 and errno. */
static int open_grpc_descriptor(struct http2_connection *http2)
{
    if (http2->is_handed_over)
        return fcntl(http2->connection->fd, F_DUPFD_CLOEXEC, 0);
    int pair[2];
    if (socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC | SOCK_NONBLOCK, 0, pair) != 0)
        return -1;
    http2->grpc_side.fd = pair[0];
    socket_set_option(pair[0], SOL_SOCKET, SO_SNDBUF, STRANGER_PAIR_BUFFER_BYTES);
    socket_set_option(pair[1], SOL_SOCKET, SO_SNDBUF, PAIR_BUFFER_BYTES);
    return pair[1];
}

static void close_grpc_side(struct http2_connection *http2)
{
    if (http2->grpc_side.fd >= 0)
        close(http2->grpc_side.fd);
}

int http2_open(struct http2_connections *all, struct connection *connection, bool hands_over,
               struct http2_connection **out, int *out_grpc_fd)
{
    INVARIANT(!(hands_over && connection->uses_tls));
    struct http2_connection *http2 = malloc(sizeof *http2);
    if (!http2)
        return ENOMEM;
    *http2 = (struct http2_connection){
        .references = 1,
        .connection = connection,
        .all = all,
        .is_handed_over = hands_over,
        .peer_side = {.http2 = http2, .fd = connection->fd},
        .grpc_side = {.http2 = http2, .fd = -1},
    };
    int grpc_fd = open_grpc_descriptor(http2);
    if (grpc_fd < 0) {
        int cause = errno;
        free(http2);
        return cause;
    }
    if (!add_key(http2, grpc_fd)) {
        close(grpc_fd);
        close_grpc_side(http2);
        free(http2);
        return ENOMEM;
    }
    *out = http2;
    *out_grpc_fd = grpc_fd;
    return 0;
}

void http2_unref(struct http2_connection *http2)
{
    INVARIANT(http2->references > 0);
    if (--http2->references)
        return;
    INVARIANT(!http2->can_be_found && LIST_EMPTY(&http2->calls));
    connection_free(http2->connection);
    free(http2);
}

void http2_close(struct http2_connection *http2)
{
    INVARIANT(!http2->charged.held_bytes && !http2->charged.queued_calls);
    struct connection_table *table = http2->all->table;
    uv_mutex_lock(&table->lock);
    remove_key(http2);
    uv_mutex_unlock(&table->lock);

    free(http2->unchecked.memory);
    free(http2->peer_side.unsent.memory);
    free(http2->grpc_side.unsent.memory);
    close_grpc_side(http2);
    connection_table_close(table, http2->connection);
    http2_unref(http2);
}

void http2_shed_handed_over(struct http2_connections *all)
{
    uv_mutex_lock(&all->table->lock);
    struct http2_connection *http2;
    RB_FOREACH (http2, key_tree, &all->by_key)
        if (http2->is_handed_over && http2->connection->is_listed)
            connection_table_shed(all->table, http2->connection, "tenants_added");
    uv_mutex_unlock(&all->table->lock);
}

void http2_hang_up_all(struct http2_connections *all)
{
    uv_mutex_lock(&all->table->lock);
    struct http2_connection *http2;
    RB_FOREACH (http2, key_tree, &all->by_key)
        connection_table_hang_up(all->table, http2->connection);
    uv_mutex_unlock(&all->table->lock);
}

/* ---- A call's connection ---- */

/* The key in the relay's label, which is the last header of its name. Both are 0 without one. */
static uint64_t read_label(const grpc_metadata_array *headers, uint32_t *out_stream_id)
{
    char digits[LABEL_DIGITS + 1] = "";
    for (size_t i = 0; i < headers->count; i++) {
        const grpc_metadata *header = &headers->metadata[i];
        if (grpc_slice_str_cmp(header->key, STREAM_HEADER) == 0 &&
            GRPC_SLICE_LENGTH(header->value) == LABEL_DIGITS)
            memcpy(digits, GRPC_SLICE_START_PTR(header->value), LABEL_DIGITS);
    }
    *out_stream_id = (uint32_t)strtoul(digits + KEY_DIGITS, NULL, 16);
    digits[KEY_DIGITS] = '\0';
    return strtoull(digits, NULL, 16);
}

static uint64_t read_descriptor(grpc_call *call)
{
    uint64_t fd = NO_KEY;
    char *peer = grpc_call_get_peer(call);
    if (strncmp(peer, "fd:", strlen("fd:")) == 0)
        fd = strtoull(peer + strlen("fd:"), NULL, 10);
    gpr_free(peer);
    return fd;
}

struct http2_connection *http2_find(struct http2_connections *all, grpc_call *call,
                                    const grpc_metadata_array *headers, uint32_t *out_stream_id)
{
    uint64_t key = read_label(headers, out_stream_id);
    if (!(key & RELAYED_KEY_BIT))
        key = read_descriptor(call);
    uv_mutex_lock(&all->table->lock);
    struct http2_connection *http2 = find_by_key(all, key);
    if (http2) {
        http2->references++;
        if (*out_stream_id > http2->last_begun_stream_id)
            http2->last_begun_stream_id = *out_stream_id;
    }
    uv_mutex_unlock(&all->table->lock);
    return http2;
}

void http2_note_call_begun(struct http2_connection *http2)
{
    if (atomic_exchange(&http2->awaits_call, false))
        (void)eventfd_write(http2->relay_wake_signal, 1);
}
