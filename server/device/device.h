/* One device at work: its books under a lock, and the threads that act on its backend. */
#pragma once

#include "server/core/books.h"
#include "server/device/workers.h"

struct device_config {
    uint32_t index, count;
    uint64_t heap_bytes[HEAP_COUNT]; /* The budgets beside the device heap, where the backend has
                                        them. */
    uint64_t headroom_bytes;
    uint64_t idle_trim;
};

/* Work for the device's own thread, which is the only one that makes plans. */
struct job {
    /* Called with the lock held, which it may drop and retake. Its result goes to `done`. */
    gpupool_error *(*run)(struct job *job);
    /* Called without the lock. It takes the error. */
    void (*done)(struct job *job, gpupool_error *error);
    STAILQ_ENTRY(job) in_queue;
};

struct device {
    struct device_config config;
    struct backend *backend;
    struct workers workers;
    uv_thread_t thread;
    bool has_thread;

    uv_mutex_t lock;
    _Atomic uint64_t arrivals, admissions; /* Of those who want the lock. */
    uv_cond_t wake;                        /* The device's own thread waits on it. */
    struct books books;
    STAILQ_HEAD(, job) jobs;
    size_t job_count;
    bool is_stopping;
    bool has_failed_in_service; /* Not from the start, so a restart may cure it. */
};

/* ---- device.c ---- */

/* Takes the backend, whatever the result. A backend that cannot be used gives an unavailable
 * device, not an error. */
gpupool_error *device_open(struct backend *backend, const struct device_config *config,
                           struct device **out);
void device_close(struct device *device);

/* Locking brings the books up to the lease clock. Unlocking wakes the device's thread if there is
 * now memory to reclaim. */
struct books *device_lock(struct device *device);
void device_unlock(struct device *device);

/* Locks after all who are waiting now. The mutex is not fair, so the device's own thread, which
 * drops it often but briefly, would otherwise shut them out for as long as it has work. */
void device_lock_last(struct device *device);

void device_read_counters(struct device *device, struct counters *out);

/* The queue needs no limit: each job belongs to a call or a connection, which have theirs. */
void device_submit(struct device *device, struct job *job);

/* With the lock held: passes on a backend's error, after failing the device if it is fatal. */
gpupool_error *device_note_error(struct device *device, gpupool_error *error);

/* ---- upkeep.c: for the device's own thread, with the lock held ---- */

/* Finishes the reclaiming and clearing that is due at the time of the call. */
void device_settle(struct device *device);
void device_sample_free(struct device *device);
void device_take_sample(struct device *device, struct sample sample);

/* Carries out and commits a plan. */
gpupool_error *device_run_plan(struct device *device, struct plan *plan);

/* Has the backend make a slab or, for a wrapped one, import the descriptor. On failure it is freed.
 */
gpupool_error *device_make_slab(struct device *device, struct slab *slab, int descriptor,
                                uint64_t used_bytes);
/* A mapping must keep the slab alive meanwhile. */
gpupool_error *device_export(struct device *device, const struct slab *slab, int *out);
/* Gives the driver back the free extents that no block has left since `idle_since`. */
gpupool_error *device_trim(struct device *device, uint64_t idle_since);

gpupool_error *device_trim_pool(struct device *device, struct pool *pool, uint64_t idle_since);
/* What all heaps hold. */
uint64_t device_reserved_bytes(const struct device *device);

/* ---- reserve.c: likewise ---- */

/* Takes a lease with a reservation, and releases cache to keep that free. */
gpupool_error *device_reserve(struct device *device, struct lease_terms terms, struct lease **out);
void device_close_reservations(struct device *device);

/* ---- allocate.c ---- */

struct allocate_job {
    struct job job; /* The caller sets `done`. */
    struct device *device;
    struct batch batch;
    uint64_t *ids;  /* One for each item; the result. */
    int descriptor; /* Of a wrapped item. */
};

/* A hit is answered on the caller's thread, and a miss on the device's. */
void device_allocate(struct allocate_job *job);

/* Frees those of the ids that the lease holds. */
void device_free(struct device *device, const struct tenant *viewer, uint64_t lease_id,
                 const uint64_t *ids, size_t count);

/* ---- transfer.c ----
 *
 * Each call but the first moves one piece, on one of the device's workers. It pins the ranges only
 * for that long, so a lease that ends cuts a transfer off at its next piece. */

enum { MAX_PIECE_RANGES = 256 };

gpupool_error *device_check_range(struct device *device, const struct range *range);
/* What a piece adds to the counters of transfers to and from the host. */
enum tally { TALLY_NOTHING, TALLY_BYTES, TALLY_BYTES_AND_CALL };

gpupool_error *device_write(struct device *device, const struct range *targets, size_t count,
                            struct parts *source, enum tally tally);
gpupool_error *device_read(struct device *device, void *target, const struct range *sources,
                           size_t count, enum tally tally);
gpupool_error *device_fill(struct device *device, const struct range *target, uint8_t value);
gpupool_error *device_copy(struct device *device, const struct range *target,
                           const struct range *source);
