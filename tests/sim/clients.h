/* What clients do. Each step calls the device as an operation of server/node would, and judges the
 * answer by the model. */
#pragma once

#include "tests/sim/model.h"

enum { ORDER_SPECS = 4, FLOOD_BLOCKS = 300 };

/* ---- picks.c ---- */

/* Mostly a live lease and its owner, but at times an ended one, a stranger or an admin. */
struct caller pick_caller(void);
/* The same, with a lease that holds something where there is one. */
struct caller pick_holder(void);
/* Mostly one that the caller's lease holds. */
uint64_t pick_held(struct caller caller);
/* Mostly one of the caller's tenant. */
uint64_t pick_allocation(struct caller caller);
uint64_t pick_size(uint64_t total_bytes);
/* LIMIT_EXCEEDED if `amount` more would take a count past its limit, or else 0. */
uint64_t limit_refusal(uint64_t count, uint64_t amount, uint64_t limit);

/* ---- calls.c: those that may wait for the device's thread ---- */

/* What a client asks for. */
struct order {
    enum topic topic;
    struct caller caller; /* For a child, its lease is the parent. */
    uint64_t ttl, limit_bytes, reserve_bytes;
    bool has_token;
    struct allocation_spec specs[ORDER_SPECS]; /* A longer batch goes round them. */
    size_t count;
    int wrapped_value;
    uint64_t allocation_id;
    enum topic promise; /* If it must succeed; otherwise 0. */
    bool must_fail;
    bool is_alone; /* No client does anything until it is answered. */
};

struct call {
    struct allocate_job job;
    struct order order;
    uint64_t ids[FLOOD_BLOCKS];
    struct moment moment;
    struct origin origin;                      /* Of its allocations. */
    uint64_t others_grown_bytes, memory_calls; /* The driver's, when it began. */
    uint64_t passing_refusals; /* Those that were justified at some time while it was open. */
    bool is_open, is_reserving, has_evicted, has_shrunk_cache;
    bool has_emptied_cache; /* As it must, once it has evicted a name for the device's memory. */
    struct memo *memo;
    struct call_key key; /* For its receipt. It has a request id if it has a memo. */
};

void calls_reset(void);
/* NULL if too many are open. */
struct call *call_open(const struct order *order);
void call_submit(struct call *call, gpupool_error *(*run)(struct job *),
                 void (*done)(struct job *, gpupool_error *));
/* The answers that faults and a failed device excuse. */
uint64_t call_excuses(const struct call *call);
/* Judges the answer as `answer` does, and remembers it for retries. */
bool call_close(struct call *call, gpupool_error *error, uint64_t allowed);
size_t calls_open_count(void);
bool calls_are_reserving(void);
bool calls_have_evicted(void);
void calls_watch(void);

/* For a crash. The open calls are never answered, and receipts have aged until that time. */
void calls_cut_off(uint64_t committed_at);
/* For each restore: first this, and then the next for each of the journal's receipts. */
void calls_forget_recalls(void);
gpupool_error *calls_recall(void *state, const struct call_key *key, enum status status,
                            struct iovec answer);
/* One of these follows the last: every receipt that was due must have come, or else none need. */
void calls_resume(uint64_t began_at);
void calls_forget_answers(void);

/* Starts an order, at times under a request id. */
void order_send(const struct order *order, void (*start)(struct call *));
void step_repeat(void);

static inline struct call *call_of(struct job *job)
{
    return CONTAINER_OF(job, struct call, job.job);
}

/* ---- leases.c ---- */

void start_acquire(struct call *call);
void step_acquire(void);
void step_acquire_child(void);
void step_reserve(void);
void step_renew(void);
void step_release(void);
void step_revoke(void);
void step_client_death(void);

/* ---- blocks.c ---- */

void start_allocate(struct call *call);
struct allocation_spec spec_of(enum heap_kind heap, uint64_t size_bytes, bool is_mappable);
void step_allocate(void);
void step_allocate_mappable(void);
void step_use_reservation(void);
void step_wrap(void);
void step_free(void);
void free_newest_block(struct model_lease *lease);
/* QUOTA_EXCEEDED and LIMIT_EXCEEDED, if the order could meet them now. */
uint64_t allocate_refusals(const struct order *order);

/* ---- sharing.c ---- */

extern const char *const name_texts[NAMES];

void step_hold(void);
void step_map(void);
void step_store(void);
void step_unmap(void);
/* Closes those made through a lease or, with 0, all. */
void close_mappings(uint64_t lease_id);
/* Their clients were still waiting at a crash. */
void close_unanswered_mappings(void);
void step_create_name(void);
void step_seal_name(void);
void step_open_name(void);
void step_delete_name(void);
void open_name(struct caller caller, size_t index, bool may_create);
void seal_name(struct caller caller, size_t index, struct model_name wanted);
void delete_name(size_t tenant, size_t index);

/* ---- evictions.c ---- */

/* In whole granules, for a reservation or one plain block on the device heap. Otherwise 0. */
uint64_t order_whole_bytes(const struct order *order);

void step_publish(void);
void step_press(void);

/* ---- transfers.c ---- */

void step_write(void);
void step_read(void);
void step_fill(void);
void step_copy(void);

/* ---- machine.c ---- */

void pass_time(uint64_t duration);
void step_time(void);
void step_other_processes(void);
void step_set_quota(void);
void step_crowd(void);
void step_trim(void);
void step_reset_peaks(void);
void step_probe(void);
