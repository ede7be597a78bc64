#include "server/device/cache_batch.h"

#include <string.h>

#include "server/device/health.h"
#include "server/device/lock.h"
#include "server/device/thread.h"

/* For one hold of a lock. */
enum { KEYS_AT_ONCE = 128 };
#define PASSED_OVER_AT_ONCE (64 * KIB)

/* ---- Finding ---- */

static void act_on(struct ledger *ledger, enum cache_verb verb, struct batch_key *key,
                   struct cache_entry *entry)
{
    struct activity *activity = &ledger->activity;
    if (verb == CACHE_GET && entry && key->size_bytes && key->size_bytes != entry->size_bytes)
        entry = NULL;
    if (verb == CACHE_FIND) {
        key->is_ok = entry != NULL;
        (*(entry ? &activity->cache_lookup_hits : &activity->cache_lookup_misses))++;
        /* A get is about to follow, and counts as the use. This only keeps it until then. */
        if (entry && entry->use_count == 0)
            policy_note_use(entry);
    } else if (entry) {
        key->entry = entry;
        key->size_bytes = entry->size_bytes;
        entry_retain(entry);
        policy_note_use(entry);
    } else {
        key->size_bytes = 0;
        activity->cache_misses++;
    }
}

static struct cache_namespace *namespace_of(struct ledger *ledger, const struct cache_batch *batch)
{
    return namespace_find(tenant_cache_find(ledger, batch->tenant), batch->name_space);
}

static struct cache_entry *find_entry(struct ledger *ledger, const struct cache_batch *batch,
                                      const struct batch_key *key)
{
    const struct cache_namespace *name_space = namespace_of(ledger, batch);
    return name_space ? entry_table_find(&name_space->table, key->key) : NULL;
}

static void delete_all(struct ledger *ledger, const struct cache_batch *batch,
                       struct batch_key **group, size_t count)
{
    for (size_t i = 0; i < count; i++) {
        struct cache_entry *entry = find_entry(ledger, batch, group[i]);
        group[i]->is_ok = entry != NULL;
        if (entry)
            entry_remove(ledger, entry);
    }
}

static void find_all(struct ledger *ledger, const struct cache_batch *batch,
                     struct batch_key **group, size_t count)
{
    struct cache_key keys[KEYS_AT_ONCE];
    struct cache_entry *found[KEYS_AT_ONCE] = {NULL};
    const struct cache_namespace *name_space = namespace_of(ledger, batch);
    for (size_t i = 0; i < count; i++)
        keys[i] = group[i]->key;
    if (name_space)
        entry_table_find_all(&name_space->table, keys, count, found);
    for (size_t i = 0; i < count; i++)
        act_on(ledger, batch->verb, group[i], found[i]);
}

/* Serves those of the next few keys that are on the first one's device. */
static void serve_group(struct cache_batch *batch, size_t first)
{
    struct device *device = batch->keys[first].device;
    struct batch_key *group[KEYS_AT_ONCE];
    size_t count = 0;
    for (size_t i = first; i < min_u64(first + KEYS_AT_ONCE, batch->count); i++) {
        if (batch->keys[i].device == device && !batch->keys[i].is_begun) {
            batch->keys[i].is_begun = true;
            group[count++] = &batch->keys[i];
        }
    }
    struct ledger *ledger = device_enter(device);
    if (batch->verb == CACHE_DELETE)
        delete_all(ledger, batch, group, count);
    else
        find_all(ledger, batch, group, count);
    device_leave(device);
}

static void pass_finished_keys(struct cache_batch *batch)
{
    while (batch->next < batch->count &&
           batch->keys[batch->next].done_bytes == batch->keys[batch->next].size_bytes)
        batch->next++;
}

/* A put looks each key up as its bytes come, since it may have been put or evicted by then. */
void cache_batch_begin(struct cache_batch *batch)
{
    for (size_t i = 0; i < batch->count; i++) {
        struct batch_key *key = &batch->keys[i];
        if (batch->verb != CACHE_PUT && !key->device)
            key->size_bytes = 0;
        else if (batch->verb != CACHE_PUT && !key->is_begun)
            serve_group(batch, i);
        batch->left_bytes += key->size_bytes;
    }
    pass_finished_keys(batch);
}

/* ---- One value, with its device's lock held ---- */

/* From here on its bytes are passed over. */
static void end_value(struct ledger *ledger, const struct cache_batch *batch, struct batch_key *key,
                      bool is_ok)
{
    if (key->entry)
        entry_release(ledger, key->entry);
    key->entry = NULL;
    key->is_ok = is_ok;
    if (batch->verb == CACHE_GET)
        (*(is_ok ? &ledger->activity.cache_hits : &ledger->activity.cache_misses))++;
    else if (!is_ok)
        ledger->activity.cache_failed_puts++;
}

static gpupool_error *begin_entry(struct ledger *ledger, const struct cache_batch *batch,
                                  struct batch_key *key)
{
    struct tenant_account *account = NULL;
    struct tenant_cache *own = NULL;
    TRY(account_require(ledger, batch->tenant, &account));
    TRY(tenant_cache_require(ledger, account, &own));
    if (batch->takes_no_entries || !cache_could_hold(ledger, own, key->size_bytes))
        return NULL;
    return entry_begin(ledger, own, batch->name_space, key->key, key->size_bytes, &key->entry);
}

static void begin_put(struct ledger *ledger, const struct cache_batch *batch, struct batch_key *key)
{
    struct cache_entry *present = find_entry(ledger, batch, key);
    key->is_begun = true;
    if (present)
        policy_note_use(present);
    else
        error_free(begin_entry(ledger, batch, key));
    if (!key->entry)
        end_value(ledger, batch, key, present != NULL);
}

/* Moves on to a fragment that has bytes left, if the value is still there and can have one. */
static enum placing prepare(struct ledger *ledger, struct cache_batch *batch, struct batch_key *key)
{
    if (!key->is_begun)
        begin_put(ledger, batch, key);
    if (!key->entry)
        return PLACING_FAILED;
    enum placing placing = PLACING_DONE;
    bool has_bytes_left = key->fragment && entry_is_alive(key->entry) &&
                          key->fragment_done_bytes < key->fragment->size;
    if (!entry_is_alive(key->entry))
        placing = PLACING_FAILED;
    else if (!has_bytes_left && batch->verb == CACHE_GET)
        key->fragment = key->fragment ? key->fragment->next : &key->entry->first;
    else if (!has_bytes_left)
        placing = entry_find_room(ledger, key->entry, &key->fragment,
                                  key->size_bytes - key->done_bytes, !batch->may_not_ask);
    if (placing == PLACING_DONE && !has_bytes_left) {
        key->fragment_done_bytes = 0;
        batch->may_not_ask = false;
    }
    if (placing == PLACING_FAILED)
        end_value(ledger, batch, key, false);
    return placing;
}

/* ---- A piece: the next bytes of one value or of several, on one device ---- */

struct value_piece {
    struct batch_key *keys[MAX_PIECE_RANGES];
    struct backend_interval intervals[MAX_PIECE_RANGES];
    size_t count, size_bytes;
};

static void add_to_piece(struct ledger *ledger, struct value_piece *piece, struct batch_key *key,
                         size_t most_bytes)
{
    const struct fragment *fragment = key->fragment;
    uint64_t size = min_u64(
        min_u64(fragment->size - key->fragment_done_bytes, key->size_bytes - key->done_bytes),
        most_bytes - piece->size_bytes);
    uint64_t address = allocation_address(ledger, fragment->page->block) + fragment->offset +
                       key->fragment_done_bytes;
    entry_pin(key->entry);
    piece->keys[piece->count] = key;
    piece->intervals[piece->count++] = (struct backend_interval){address, size, HEAP_DEVICE, false};
    piece->size_bytes += size;
}

/* Returns what the first value came to. The piece is empty unless that is PLACING_DONE. */
static enum placing pin_piece(struct cache_batch *batch, struct value_piece *piece,
                              size_t most_bytes)
{
    struct batch_key *key = &batch->keys[batch->next], *end = batch->keys + batch->count;
    struct device *device = key->device;
    struct ledger *ledger = device_enter(device);
    enum placing first = prepare(ledger, batch, key);
    while (first == PLACING_AGAIN) {
        device_leave(device);
        device_reenter(device);
        first = prepare(ledger, batch, key);
    }
    piece->count = 0;
    piece->size_bytes = 0;
    for (enum placing placing = first; placing == PLACING_DONE;
         placing = prepare(ledger, batch, key)) {
        add_to_piece(ledger, piece, key, most_bytes);
        bool ends_value =
            key->done_bytes + piece->intervals[piece->count - 1].size == key->size_bytes;
        do
            key++;
        while (key < end && key->size_bytes == 0);
        if (!ends_value || piece->count == MAX_PIECE_RANGES || piece->size_bytes == most_bytes ||
            key == end || key->device != device)
            break;
    }
    device_leave(device);
    return first;
}

/* A get's last piece was pinned while its value was there, so it is whole whatever came after. */
static void finish_value(struct ledger *ledger, const struct cache_batch *batch,
                         struct batch_key *key)
{
    bool is_ok =
        batch->verb == CACHE_GET || (entry_is_alive(key->entry) && entry_store(ledger, key->entry));
    end_value(ledger, batch, key, is_ok);
}

/* It takes the error. A mover may have moved only the start of the piece. */
static void unpin_piece(struct cache_batch *batch, const struct value_piece *piece,
                        size_t moved_bytes, gpupool_error *error)
{
    struct device *device = piece->keys[0]->device;
    struct ledger *ledger = device_enter(device);
    for (size_t i = 0; i < piece->count; i++) {
        struct batch_key *key = piece->keys[i];
        uint32_t size = (uint32_t)min_u64(piece->intervals[i].size, moved_bytes);
        moved_bytes -= size;
        entry_unpin(ledger, key->entry);
        key->done_bytes += size;
        key->fragment_done_bytes += size;
        if (error)
            end_value(ledger, batch, key, false);
        else if (key->done_bytes == key->size_bytes)
            finish_value(ledger, batch, key);
    }
    error_free(device_note_error(device, error));
    device_leave(device);
}

static size_t move_piece(struct cache_batch *batch, const struct value_piece *piece,
                         struct value_bytes bytes)
{
    struct backend *backend = piece->keys[0]->device->backend;
    size_t moved_bytes = piece->size_bytes;
    gpupool_error *error = NULL;
    if (bytes.mover.move) {
        INVARIANT(backend->is_host_memory);
        struct iovec parts[MAX_PIECE_RANGES];
        for (size_t i = 0; i < piece->count; i++)
            parts[i] = (struct iovec){(void *)(uintptr_t)piece->intervals[i].address,
                                      piece->intervals[i].size};
        moved_bytes = bytes.mover.move(bytes.mover.state, parts, piece->count);
    } else if (bytes.source) {
        /* A write that fails may leave its reader anywhere. */
        struct iov_reader reader = *bytes.source;
        error = backend->ops->write(backend, piece->intervals, piece->count, &reader);
        iov_reader_read(bytes.source, NULL, moved_bytes);
    } else {
        error = backend->ops->read(backend, bytes.target, piece->intervals, piece->count);
        /* The buffer may still hold what an earlier call had there. */
        if (error)
            memset(bytes.target, 0, moved_bytes);
    }
    unpin_piece(batch, piece, moved_bytes, error);
    return moved_bytes;
}

static size_t pass_over(const struct cache_batch *batch, struct batch_key *key,
                        struct value_bytes bytes, size_t most_bytes)
{
    static const uint8_t zeros[PASSED_OVER_AT_ONCE];
    uint8_t dropped[PASSED_OVER_AT_ONCE];
    size_t size = min_u64(most_bytes, key->size_bytes - key->done_bytes);
    if (bytes.mover.move)
        size = mover_move(bytes.mover, batch->verb == CACHE_GET ? (void *)zeros : dropped,
                          min_u64(size, PASSED_OVER_AT_ONCE));
    else if (bytes.source)
        iov_reader_read(bytes.source, NULL, size);
    else
        memset(bytes.target, 0, size);
    key->done_bytes += (uint32_t)size;
    return size;
}

struct device *cache_batch_device(const struct cache_batch *batch)
{
    INVARIANT(batch->left_bytes > 0);
    const struct batch_key *key = &batch->keys[batch->next];
    return key->is_begun && !key->entry ? NULL : key->device;
}

size_t cache_batch_step(struct cache_batch *batch, struct value_bytes bytes, size_t most_bytes)
{
    INVARIANT(!batch->needs_page && most_bytes > 0);
    struct value_piece piece;
    enum placing placing = PLACING_FAILED;
    most_bytes = min_u64(most_bytes, PIECE_BYTES);
    if (cache_batch_device(batch))
        placing = pin_piece(batch, &piece, most_bytes);
    batch->needs_page = placing == PLACING_NEEDS_PAGE;
    if (batch->needs_page)
        return 0;
    size_t moved_bytes = placing == PLACING_DONE
                             ? move_piece(batch, &piece, bytes)
                             : pass_over(batch, &batch->keys[batch->next], bytes, most_bytes);
    SUBTRACT(batch->left_bytes, moved_bytes);
    pass_finished_keys(batch);
    return moved_bytes;
}

/* ---- Pages, and the end ---- */

/* What the rest of the values that go to the same device need. */
static uint64_t bytes_to_come(const struct cache_batch *batch)
{
    const struct batch_key *first = &batch->keys[batch->next];
    uint64_t bytes = 0;
    for (size_t i = batch->next; i < batch->count; i++)
        if (batch->keys[i].device == first->device)
            bytes += batch->keys[i].size_bytes - batch->keys[i].done_bytes;
    return bytes;
}

static gpupool_error *get_page(struct job *job)
{
    struct cache_batch *batch = CONTAINER_OF(job, struct cache_batch, page_job.job);
    TRY(page_job_run(job));
    batch->needs_page = false;
    batch->may_not_ask = !batch->page_job.has_got_any;
    return NULL;
}

void cache_batch_ask_for_page(struct cache_batch *batch,
                              void (*done)(struct job *job, gpupool_error *error))
{
    INVARIANT(batch->needs_page);
    batch->page_job =
        (struct page_job){.job = {.in_queue.tenant = batch->tenant, .run = get_page, .done = done},
                          .device = batch->keys[batch->next].device,
                          .tenant = batch->tenant,
                          .wanted_bytes = bytes_to_come(batch)};
    device_submit(batch->page_job.device, &batch->page_job.job);
}

void cache_batch_end(struct cache_batch *batch)
{
    for (struct batch_key *key = batch->keys + batch->next; key < batch->keys + batch->count;
         key++) {
        if (!key->entry)
            continue;
        end_value(device_enter(key->device), batch, key, false);
        device_leave(key->device);
    }
}
