/* What one device consists of: a ledger under a lock, a backend, and the threads that act on it.
 *
 * Any thread may take the lock. It is never held across a call of the backend. Only the device's
 * own thread makes plans, so it can drop the lock in the middle of one. */
#pragma once

#include "server/core/ledger.h"
#include "server/device/workers.h"
#include "server/vault/deposits.h"

struct device_config {
    uint32_t index, id_slot;
    struct token_store *tokens;
    /* The budgets of the heaps that the backend has. For the device heap, 0 means all. */
    uint64_t heap_bytes[HEAP_COUNT];
    uint64_t headroom_bytes;
    uint64_t cache_bytes, cache_index_bytes; /* As the ledger's, but the first may be any size. */
    uint64_t idle_trim; /* How long cache may lie unused before it goes back to the driver. */

    /* Where its memory and its journal are kept, once its backend is keepable. Or else NULL. */
    struct deposits *deposits;
    bool saves_small_extents; /* Too few descriptors are set aside for all to be small. */
    uint64_t instance_id;
};

/* Work for the device's own thread. Tenants take turns. */
struct job {
    struct fair_queue_item in_queue;
    /* Called with the lock held, which it may drop and retake. Its result goes to `done`, unless
     * that is &job_waits. */
    gpupool_error *(*run)(struct job *job);
    /* Called without the lock. It takes the error. */
    void (*done)(struct job *job, gpupool_error *error);

    uint64_t awaited_bytes; /* The most that it has given to device_await_reclaiming. */
    uint64_t resumes_at;    /* On the device's count of reclaim_steps. */
    TAILQ_ENTRY(job) in_waiting;
};

/* Lets a thread wait until those who already wait for the device's lock have had it. */
struct lock_fairness {
    _Atomic uint64_t arrivals;   /* How often a thread has asked for the device's lock, */
    _Atomic uint64_t admissions; /* and how often one has got it. */
    /* The lowest count of admissions that a thread waits for, or UINT64_MAX. */
    _Atomic uint64_t awaited_admissions;
    uv_mutex_t lock; /* For that wait. It may be taken under the device's. */
    uv_cond_t has_admitted;
};

enum hang { HANG_NONE, HANG_PRESENT, HANG_HOPELESS };

struct device {
    /* These need no lock. */
    struct device_config config;
    struct backend *backend;
    _Atomic uint64_t cache_weight; /* Its cache_limit_bytes. */
    int journal_descriptor;        /* Until the vault has it. Otherwise -1. */
    uint64_t journal_key;
    struct plan excess;              /* From its restore until its start. See ledger_restore. */
    struct workers workers;          /* For transfers. */
    struct workers slow_call_worker; /* For lists and large batches, which hold the lock long. */
    uv_thread_t thread;
    bool has_thread;
    LIST_HEAD(, extent) extents; /* That thread's, and so is the next. */
    struct progress progress;
    struct lock_fairness fairness;
    _Atomic uint64_t contentions; /* How often the lock was dropped while another waited for it. */

    uv_mutex_t lock; /* It guards all that follows. */
    uv_cond_t wake;  /* The device's own thread waits on it. */
    struct ledger ledger;
    struct record record;                   /* The journal's, of the device itself. */
    struct other_processes other_processes; /* As of the last sample. */
    const struct tenant *staging_holders[STAGING_BUFFERS]; /* NULL for a buffer that is free. */
    struct fair_queue jobs;
    TAILQ_HEAD(, job) waiting_jobs; /* They wait for freed memory to come back. */
    size_t job_count;               /* In those two. */
    struct job *running_job;
    uint64_t reclaim_steps; /* Ever. */
    enum hang hang;
    bool is_stopping;
    bool has_failed_in_service; /* Not from the start, so a restart may cure it. */
};

/* For invariants: whether the calling thread holds the lock. */
static inline bool device_is_locked(const struct device *device)
{
    return holds_mutex(&device->lock);
}

/* For invariants: whether it does, and is the device's own thread. */
static inline bool device_is_locked_by_its_thread(const struct device *device)
{
    return device_is_locked(device) && is_on_thread(device->thread);
}

static inline bool device_has_failed(const struct device *device)
{
    INVARIANT(device_is_locked(device));
    return device->ledger.failure[0] != '\0';
}

/* Whether any memory that counts as free has yet to come back. */
static inline bool device_has_backlog(const struct device *device)
{
    INVARIANT(device_is_locked(device));
    const struct ledger *ledger = &device->ledger;
    return ledger->retired_count || ledger->unreclaimed_count || ledger->dropped_count ||
           !LIST_EMPTY(&ledger->closing);
}

/* What all heaps hold of the driver's memory. */
static inline uint64_t device_reserved_bytes(const struct device *device)
{
    INVARIANT(device_is_locked(device));
    uint64_t total = 0;
    for (size_t heap = 0; heap < HEAP_COUNT; heap++)
        total += heap_reserved_bytes(&device->ledger.heaps[heap]);
    return total;
}
