/* The keys of one call on the cache, and the bytes of their values on their way in or out. Each key
 * has its own device. These take the devices' locks themselves, and one thread at a time uses a
 * batch.
 *
 * Nothing here fails. Whatever goes wrong with a value, its key is just not `is_ok`, and its bytes
 * are passed over: a put's are dropped, and a get's are zeros. */
#pragma once

#include "server/device/cache_pages.h"
#include "server/device/transfer.h"

struct batch_key {
    /* The caller's. */
    struct cache_key key;
    struct device *device; /* NULL if no device has a cache. */
    /* A put's size. For a get, the only size that will do or 0, and then the size that was found.
     */
    uint32_t size_bytes;

    bool is_ok; /* The result: it was found, deleted, stored or sent whole. */

    bool is_begun;
    uint32_t done_bytes, fragment_done_bytes;
    struct cache_entry *entry; /* NULL while its bytes are passed over. */
    struct fragment *fragment;
};

enum cache_verb { CACHE_FIND, CACHE_DELETE, CACHE_GET, CACHE_PUT };

/* The caller sets the first group, and the rest starts as zero. */
struct cache_batch {
    enum cache_verb verb;
    struct tenant *tenant;
    const char *name_space;
    struct batch_key *keys;
    size_t count;
    bool takes_no_entries; /* A put finds what is present, and stores nothing. */

    uint64_t left_bytes;
    size_t next; /* The key whose bytes come next. */
    bool needs_page, may_not_ask;
    struct page_job page_job;
};

/* That is all of a find or a delete. The other two then have left_bytes to move. */
void cache_batch_begin(struct cache_batch *batch);
/* At any time, unless it waits for a page. A value that has not moved whole is not ok. */
void cache_batch_end(struct cache_batch *batch);

/* Where the bytes come from or go to. It has one of the three. */
struct value_bytes {
    struct byte_mover mover; /* Only for host memory, and then on any thread. */
    struct iov_reader *source;
    char *target;
};

/* The device on one of whose workers the next step must run, or NULL for any thread. */
struct device *cache_batch_device(const struct cache_batch *batch);

/* Moves up to a piece, and returns how many bytes. That may be none if the mover has none, or if
 * the batch then needs_page. */
size_t cache_batch_step(struct cache_batch *batch, struct value_bytes bytes, size_t most_bytes);

/* For one that needs_page. `done` gets its page_job.job, on the device's thread, and no error. */
void cache_batch_ask_for_page(struct cache_batch *batch,
                              void (*done)(struct job *job, gpupool_error *error));
