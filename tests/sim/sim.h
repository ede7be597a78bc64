/* The simulator: the real server/core and server/device on one thread, with a fake clock, fake
 * threads and a fake driver, checked after every step against a model. */
#pragma once

#include "server/device/device.h"

#define GRANULE (2 * MIB)

/* What one seed's run is like. */
struct world {
    struct device *device;
    uint64_t device_bytes, heap_bytes[HEAP_COUNT], headroom_bytes, slack_bytes;
    uint64_t cache_bytes; /* As the flag gives it. */
    bool has_small_index; /* The host has memory for only a few of the cache's keys. */
    bool can_map[HEAP_COUNT];
    bool has_other_processes; /* Other processes change their use of the device. */
    bool has_floods;          /* Some batches have hundreds of blocks. */
    bool is_scripted;         /* Clients make no mistakes, so that a short run gets far. */
    bool is_host;             /* Its memory is kept a pool at a time, and not an extent. */
    bool has_vault, can_keep_pinned;
    bool is_driver_hung, is_restoring;
    size_t most_blocks; /* Clients free some when there are more. */
    uint64_t idle_trim, steps;
};

extern struct world world;

/* ---- main.c ---- */

/* Prints the command that replays the run, and exits. */
_Noreturn PRINTF_LIKE(1) void fail(const char *format, ...);

#define EXPECT(condition) \
    ((condition) ? (void)0 : fail("%s:%d: %s", __FILE__, __LINE__, #condition))
#define EXPECT_EQUAL(actual, expected) \
    expect_within(#actual, actual, expected, expected, __FILE__, __LINE__)
#define EXPECT_WITHIN(actual, least, most) \
    expect_within(#actual, actual, least, most, __FILE__, __LINE__)

static inline void expect_within(const char *what, uint64_t actual, uint64_t least, uint64_t most,
                                 const char *file, int line)
{
    if (actual < least || actual > most)
        fail("%s:%d: %s is %" PRIu64 ", not from %" PRIu64 " to %" PRIu64, file, line, what, actual,
             least, most);
}

/* ---- chance.c ---- */

void chance_seed(uint64_t seed);
uint64_t below(uint64_t bound);

static inline bool one_in(uint64_t odds)
{
    return odds && below(odds) == 0;
}

/* Whether a client gets this wrong. */
static inline bool blunders(uint64_t odds)
{
    return !world.is_scripted && one_in(odds);
}

enum fault_source { FAULT_MALLOC, FAULT_DRIVER, FAULT_SOURCES };

struct faults {
    uint64_t odds;        /* One call in this many fails; 0 for none. */
    uint64_t first, last; /* So do the calls with these numbers, counted from 1. */
    uint64_t calls, count;
};

extern struct faults faults[FAULT_SOURCES];
extern bool faults_are_paused;

/* Counts a call, and says whether it is to fail. */
bool fault_strikes(enum fault_source source);
void faults_stop(void);

/* The linker's --wrap sends the product's calls to these names. */
#define WRAP(type, name, parameters) \
    type real_##name parameters __asm__("__real_" #name); \
    type wrapped_##name parameters __asm__("__wrap_" #name); \
    type wrapped_##name parameters

/* ---- mallocs.c ---- */

extern uint64_t live_mallocs;

bool malloc_fails(void);
/* Frees all that the product has. */
void mallocs_free_all(void);

/* The simulator's own memory, which is neither counted nor refused. Size 0 frees it. */
void *own_resize(void *memory, size_t size);

/* ---- tally.c ---- */

/* A set of statuses. */
#define IS(name) (UINT64_C(1) << STATUS_##name)
#define LEASE_ANSWERS (IS(OK) | IS(LEASE_LOST) | IS(DEVICE_FAILED))
#define CREATE_ANSWERS (LEASE_ANSWERS | IS(LIMIT_EXCEEDED) | IS(OUT_OF_HOST_MEMORY))
#define RANGE_ANSWERS (LEASE_ANSWERS | IS(NOT_FOUND) | IS(OUT_OF_RANGE) | IS(INTERNAL))

/* X(name, the answers that a run must see). Clients and the machine do these. */
#define OPERATIONS(X) \
    X(acquire, IS(OK) | IS(DEVICE_FAILED) | IS(LIMIT_EXCEEDED) | IS(OUT_OF_HOST_MEMORY)) \
    X(acquire_child, LEASE_ANSWERS | IS(INVALID_ARGUMENT)) \
    X(reserve, IS(OK) | IS(OUT_OF_MEMORY) | IS(QUOTA_EXCEEDED) | IS(INTERNAL)) \
    X(reserve_external, IS(OK) | IS(OUT_OF_MEMORY)) \
    X(renew, IS(OK) | IS(LEASE_LOST)) \
    X(release, IS(OK)) \
    X(revoke, LEASE_ANSWERS) \
    X(allocate, \
      CREATE_ANSWERS | IS(OUT_OF_MEMORY) | IS(QUOTA_EXCEEDED) | IS(NO_SUCH_HEAP) | IS(INTERNAL)) \
    X(allocate_mappable, CREATE_ANSWERS | IS(OUT_OF_MEMORY) | IS(NOT_MAPPABLE)) \
    X(wrap, CREATE_ANSWERS | IS(NOT_MAPPABLE)) \
    X(repeat, IS(OK) | IS(INVALID_ARGUMENT)) \
    X(free, IS(OK)) \
    X(hold, CREATE_ANSWERS | IS(NOT_FOUND) | IS(QUOTA_EXCEEDED)) \
    X(map, CREATE_ANSWERS | IS(NOT_FOUND) | IS(NOT_MAPPABLE)) \
    X(store, IS(OK)) \
    X(unmap, IS(OK)) \
    X(create_name, CREATE_ANSWERS | IS(NOT_FOUND)) \
    X(seal_name, CREATE_ANSWERS | IS(SEALED) | IS(WRONG_STATE) | IS(INVALID_ARGUMENT)) \
    X(open_name, LEASE_ANSWERS | IS(NOT_FOUND) | IS(QUOTA_EXCEEDED)) \
    X(delete_name, IS(OK) | IS(NOT_FOUND)) \
    X(evict, IS(OK)) \
    X(write, RANGE_ANSWERS | IS(SEALED)) \
    X(read, RANGE_ANSWERS) \
    X(fill, RANGE_ANSWERS | IS(SEALED)) \
    X(copy, RANGE_ANSWERS | IS(SEALED)) \
    X(put, IS(OK)) \
    X(get, IS(OK)) \
    X(find_key, IS(OK)) \
    X(delete_key, IS(OK)) \
    X(clear_namespace, IS(OK)) \
    X(trim, IS(OK) | IS(INTERNAL)) \
    X(reset_peaks, IS(OK)) \
    X(set_quota, IS(OK)) \
    X(restore, IS(OK) | IS(INVALID_ARGUMENT) | IS(OUT_OF_MEMORY) | IS(OUT_OF_HOST_MEMORY))

/* These come about, in a run that is long enough. */
#define OCCASIONS(X) \
    X(lease_expired, IS(OK)) \
    X(child_ended_with_parent, IS(OK)) \
    X(large_lease_ended, IS(OK)) \
    X(client_died, IS(OK)) \
    X(block_orphaned, IS(OK)) \
    X(block_freed_in_transfer, IS(OK)) \
    X(block_outlived_reservation, IS(OK)) \
    X(block_spilled, IS(OK)) \
    X(block_confined, IS(OK)) \
    X(linger_ran_out, IS(OK)) \
    X(writer_died, IS(OK)) \
    X(evicted_for_quota, IS(OK)) \
    X(evicted_for_reservation, IS(OK)) \
    X(evicted_within_reservation, IS(OK)) \
    X(evicted_after_reservation, IS(OK)) \
    X(newer_name_spared, IS(OK)) \
    X(refused_without_evicting, IS(OK)) \
    X(promise_kept_by_evicting, IS(OK)) \
    X(request_joined, IS(OK)) \
    X(request_forgotten, IS(OK)) \
    X(extent_moved, IS(OK)) \
    X(driver_was_full, IS(OK)) \
    X(neighbour_changed, IS(OK)) \
    X(neighbour_drew, IS(OK)) \
    X(daemon_paused, IS(OK)) \
    X(device_lost, IS(OK)) \
    X(expired_in_time, IS(OK)) \
    X(hang_noticed, IS(OK)) \
    X(ledger_recounted, IS(OK)) \
    X(kept_largest_block, IS(OK)) \
    X(kept_largest_mappable, IS(OK)) \
    X(kept_reservable, IS(OK)) \
    X(kept_whole_reservation, IS(OK)) \
    X(kept_many_in_reservation, IS(OK)) \
    X(crash, IS(OK)) \
    X(crash_in_plan, IS(OK)) \
    X(crash_in_clear, IS(OK)) \
    X(crash_in_transfer, IS(OK)) \
    X(crash_in_eviction, IS(OK)) \
    X(crash_in_reclaiming, IS(OK)) \
    X(crash_in_restore, IS(OK)) \
    X(crash_in_handover, IS(OK)) \
    X(budget_raised, IS(OK)) \
    X(budget_lowered, IS(OK)) \
    X(reservation_restored, IS(OK)) \
    X(host_block_restored, IS(OK)) \
    X(wrapped_block_restored, IS(OK)) \
    X(stranded_block_restored, IS(OK)) \
    X(mapping_restored, IS(OK)) \
    X(unanswered_mapping_restored, IS(OK)) \
    X(linger_restored, IS(OK)) \
    X(eviction_order_restored, IS(OK)) \
    X(answer_restored, IS(OK)) \
    X(refusal_restored, IS(OK)) \
    X(repeat_after_restart, IS(OK)) \
    X(lease_lost_heap, IS(OK)) \
    X(lease_lost_descriptor, IS(OK)) \
    X(lost_to_refused_import, IS(OK)) \
    X(name_lost, IS(OK)) \
    X(mapping_lost_memory, IS(OK)) \
    X(mapping_lost_connection, IS(OK)) \
    X(device_lost_in_restore, IS(OK)) \
    X(failed_gpu_restarted, IS(OK)) \
    X(failed_host_restarted, IS(OK)) \
    X(put_of_present_key, IS(OK)) \
    X(put_overtaken, IS(OK)) \
    X(put_found_no_room, IS(OK)) \
    X(putter_died, IS(OK)) \
    X(cleared_during_put, IS(OK)) \
    X(evicted_during_put, IS(OK)) \
    X(kept_room_for_put, IS(OK)) \
    X(kept_put_by_evicting, IS(OK)) \
    X(kept_equal_share, IS(OK)) \
    X(get_of_other_size, IS(OK)) \
    X(value_went_during_get, IS(OK)) \
    X(entry_gave_way_to_put, IS(OK)) \
    X(entry_gave_way_to_tenant, IS(OK)) \
    X(entry_gave_way_to_allocation, IS(OK)) \
    X(entry_gave_way_to_reservation, IS(OK)) \
    X(entry_gave_way_to_neighbour, IS(OK)) \
    X(entry_gave_way_to_quota, IS(OK)) \
    X(entry_gave_way_to_index, IS(OK)) \
    X(entry_gave_way_to_budget, IS(OK)) \
    X(entry_went_with_device, IS(OK)) \
    X(entries_went_before_name, IS(OK)) \
    X(promise_kept_by_cache, IS(OK)) \
    X(crash_in_put, IS(OK)) \
    X(entries_restored, IS(OK)) \
    X(entry_lost_memory, IS(OK)) \
    X(descriptors_recounted, IS(OK)) \
    X(journal_measured, IS(OK))

#define TOPIC_MEMBER(name, answers) ON_##name,
enum topic { OPERATIONS(TOPIC_MEMBER) OCCASIONS(TOPIC_MEMBER) TOPIC_COUNT };

void tally(enum topic topic);
/* Takes the error, whose status must be among those allowed. True for success. */
bool answer(enum topic topic, gpupool_error *error, uint64_t allowed);
/* The same for a call that did not wait, and so may have met only the latest step's faults. */
bool answer_now(enum topic topic, gpupool_error *error, uint64_t allowed);
void tally_begin_step(void);
uint64_t tally_count(enum topic topic);
void tally_clear(void);
void tally_print(void);
bool tally_has_every_operation(void);
/* How many of the answers that a run must see never came. It may print each. */
size_t tally_gaps(bool prints);

/* The answers that faults since a moment excuse. */
struct moment {
    uint64_t faults[FAULT_SOURCES];
};
struct moment moment_now(void);
uint64_t excuses_since(struct moment moment);

/* ---- threads.c ---- */

enum { DEVICE_THREAD, THREAD_COUNT = 1 + WORKER_COUNT, CLIENTS = THREAD_COUNT };

/* For a new process, whose clocks begin at 0. */
void threads_reset(void);
/* Each ends where it has stopped. */
void threads_kill(void);
void thread_start(size_t thread, void (*run)(void *), void *argument);
bool thread_is_alive(size_t thread);
bool thread_can_run(size_t thread);
/* CLIENTS if all are busy. */
size_t thread_find_idle_worker(void);
/* Runs it until it next calls the driver, takes the lock or waits. */
void thread_run(size_t thread);
void thread_yield(void);
/* CLIENTS outside all threads. */
size_t thread_current(void);

/* Whether the device's thread is where no batch or plan is open. */
bool device_is_between_jobs(void);
void device_note_job_done(void);
/* Lets time pass, of which the daemon sees nothing if it is paused. */
void clock_pass(uint64_t duration, bool is_paused);

/* ---- checks.c ---- */

/* Ends a step: brings the model up to date and compares everything. */
void check_step(void);

/* ---- leftovers.c ---- */

void check_free_memory(void);
/* For a daemon with no call open and no memory on its way back. */
void check_descriptors(void);
void check_journal_file(void);
/* For a daemon that has had no lease, name or call for a minute. */
void expect_journal_empty(void);
/* For a daemon that has closed its device, or failed to open it. */
void expect_nothing_left(void);

/* ---- evictions.c ---- */

/* The daemon is about to evict that name. */
void on_eviction(const char *tenant_name, const char *text);

/* ---- deadlines.c ---- */

/* Every client dies, and nobody calls the daemon again. */
void expect_timely_expiry(void);
void expect_hang_noticed(void);

/* ---- run.c ---- */

/* Steps the threads alone, until all wait. */
void run_threads_out(void);
void run_seed(uint64_t seed, uint64_t steps);
/* A short run through every operation, under the faults that the caller has set. A fault of the
 * driver may be fatal to the device. */
void run_script(uint64_t seed, bool is_fatal);
