#include "server/vault/deposits.h"

#include <errno.h>
#include <poll.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/eventfd.h>
#include <sys/queue.h>
#include <unistd.h>
#include <uv.h>

#include "common/base.h"
#include "common/invariant.h"
#include "common/random.h"
#include "common/text.h"
#include "common/tree.h"

/* The last daemon's process may take long to give a large GPU back. */
#define FIRST_CLAIM_TIMEOUT (60 * SECOND)
#define ANSWER_TIMEOUT SECOND
#define VAULT_GONE "the vault has gone"
enum { RETRY_MS = 50 };

struct deposit {
    uint64_t key;
    int descriptor; /* -1 once it is taken back, and only the vault's copy is left to drop. */
    enum deposit_kind kind;
    bool is_claimed, may_be_in_vault, is_unsent;
    RB_ENTRY(deposit) by_key;
    TAILQ_ENTRY(deposit) in_unsent;
};

struct deposits {
    const char *path;
    uint64_t needed_room, missed_count;
    uv_thread_t thread;
    int wake_signal;
    _Atomic bool is_started, is_ending;
    _Atomic uint64_t round_count; /* How often the thread has tried to bring a vault up to date. */

    /* Whoever talks to the vault holds this, and it guards the next three. */
    uv_mutex_t conversation;
    bool awaits_answer, is_stalled;
    uint64_t awaited_key;

    uv_mutex_t lock; /* It guards the rest, and is never held while anything is waited for. */
    int socket;      /* Or -1. It changes only under both locks. */
    uint64_t room;
    RB_HEAD(deposits_by_key, deposit) by_key;
    TAILQ_HEAD(, deposit) unsent;
    struct deposits_status status;
};

static int compare_keys(const struct deposit *a, const struct deposit *b)
{
    return compare_u64(a->key, b->key);
}

TREE_DEFINE(deposits_by_key, deposit, by_key, compare_keys)

/* ---- The list, with the lock held ---- */

static struct deposit *find(struct deposits *deposits, uint64_t key)
{
    INVARIANT(holds_mutex(&deposits->lock));
    return RB_FIND(deposits_by_key, &deposits->by_key, &(struct deposit){.key = key});
}

static void mark_sent(struct deposits *deposits, struct deposit *deposit)
{
    if (deposit->is_unsent)
        TAILQ_REMOVE(&deposits->unsent, deposit, in_unsent);
    deposit->is_unsent = false;
}

/* Drops go first, since they make room in a vault that is full. */
static void mark_unsent(struct deposits *deposits, struct deposit *deposit)
{
    mark_sent(deposits, deposit);
    if (deposit->descriptor < 0)
        TAILQ_INSERT_HEAD(&deposits->unsent, deposit, in_unsent);
    else
        TAILQ_INSERT_TAIL(&deposits->unsent, deposit, in_unsent);
    deposit->is_unsent = true;
}

static void forget(struct deposits *deposits, struct deposit *deposit)
{
    mark_sent(deposits, deposit);
    RB_REMOVE(deposits_by_key, &deposits->by_key, deposit);
    free(deposit);
}

static int take_back(struct deposits *deposits, struct deposit *deposit)
{
    int descriptor = deposit->descriptor;
    INVARIANT(descriptor >= 0);
    deposit->descriptor = -1;
    SUBTRACT(deposits->status.count, 1);
    if (deposit->may_be_in_vault)
        mark_unsent(deposits, deposit);
    else
        forget(deposits, deposit);
    return descriptor;
}

static void wake_thread(struct deposits *deposits)
{
    (void)eventfd_write(deposits->wake_signal, 1);
}

/* The thread keeps trying for as long as there is one. */
static void set_shortfall(struct deposits *deposits, const char *shortfall)
{
    INVARIANT(holds_mutex(&deposits->lock));
    if (!deposits->status.shortfall[0])
        wake_thread(deposits);
    text_copy(deposits->status.shortfall, sizeof deposits->status.shortfall, shortfall);
}

/* ---- Telling the vault ---- */

/* False if the vault has not done what it was last asked. */
static bool take_answer(struct deposits *deposits)
{
    struct vault_message answer;
    int descriptor;
    bool has_come = vault_await(deposits->socket, deposits->is_stalled ? 0 : ANSWER_TIMEOUT,
                                &answer, &descriptor);
    if (descriptor >= 0)
        close(descriptor);
    deposits->is_stalled = !has_come;
    deposits->awaits_answer = !has_come;
    if (has_come && answer.type == VAULT_DONE)
        return true;

    uv_mutex_lock(&deposits->lock);
    struct deposit *refused = has_come ? find(deposits, deposits->awaited_key) : NULL;
    if (refused)
        mark_unsent(deposits, refused);
    set_shortfall(deposits, has_come ? "the vault is full; raise its ulimit -n"
                                     : "the vault does not answer");
    uv_mutex_unlock(&deposits->lock);
    return false;
}

/* False if nothing was sent. */
static bool send_next(struct deposits *deposits)
{
    INVARIANT(holds_mutex(&deposits->lock));
    struct deposit *next = TAILQ_FIRST(&deposits->unsent);
    if (!next) {
        deposits->status.shortfall[0] = '\0';
        return false;
    }
    bool is_drop = next->descriptor < 0;
    if (!vault_send(deposits->socket, is_drop ? VAULT_DROP : VAULT_PUT, next->key, next->kind,
                    next->descriptor)) {
        char shortfall[SHORTFALL_BYTES];
        (void)snprintf(shortfall, sizeof shortfall, "cannot send to the vault: %s",
                       strerror(errno));
        set_shortfall(deposits, shortfall);
        return false;
    }
    deposits->awaits_answer = true;
    deposits->awaited_key = next->key;
    next->may_be_in_vault = true;
    if (is_drop)
        forget(deposits, next);
    else
        mark_sent(deposits, next);
    return true;
}

/* Sends all that is unsent, unless the vault is missing, full or stalled. */
static void flush(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->conversation);
    bool goes_on = deposits->is_started && !deposits->is_ending && deposits->socket >= 0;
    while (goes_on && (!deposits->awaits_answer || take_answer(deposits))) {
        uv_mutex_lock(&deposits->lock);
        goes_on = send_next(deposits);
        uv_mutex_unlock(&deposits->lock);
    }
    uv_mutex_unlock(&deposits->conversation);
}

/* For a request without a key. One that a stalled vault has yet to read still counts. */
static void say(struct deposits *deposits, enum vault_message_type type)
{
    INVARIANT(holds_mutex(&deposits->conversation));
    if (deposits->socket >= 0 && vault_send(deposits->socket, type, 0, 0, -1)) {
        deposits->awaited_key = 0;
        (void)take_answer(deposits);
    }
}

static bool has_hung_up(const struct deposits *deposits)
{
    return poll(&(struct pollfd){deposits->socket, POLLRDHUP, 0}, 1, 0) > 0;
}

/* A vault that has gone keeps nothing, so only one that is still there counts. */
static bool is_silent(struct deposits *deposits)
{
    INVARIANT(holds_mutex(&deposits->conversation));
    return deposits->awaits_answer && !has_hung_up(deposits);
}

/* False if the vault is silent. */
static bool say_last(struct deposits *deposits, enum vault_message_type type)
{
    uv_mutex_lock(&deposits->conversation);
    if (!deposits->is_ending)
        say(deposits, type);
    deposits->is_ending = true;
    bool is_heard = !is_silent(deposits);
    uv_mutex_unlock(&deposits->conversation);
    return is_heard;
}

/* ---- The thread, which finds a new vault and fills it ---- */

static void set_vault(struct deposits *deposits, int socket, uint64_t room, const char *shortfall)
{
    uv_mutex_lock(&deposits->conversation);
    uv_mutex_lock(&deposits->lock);
    if (deposits->socket >= 0)
        close(deposits->socket);
    deposits->socket = socket;
    deposits->room = room;
    deposits->awaits_answer = false;
    deposits->is_stalled = false;
    deposits->status.has_vault = socket >= 0;
    set_shortfall(deposits, shortfall);
    uv_mutex_unlock(&deposits->lock);
    uv_mutex_unlock(&deposits->conversation);
}

/* The journals go last, so that a vault which has one also has all that it refers to. */
static void begin_fill(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->lock);
    for (enum deposit_kind kind = DEPOSIT_PLAIN; kind <= DEPOSIT_JOURNAL; kind++) {
        struct deposit *deposit = RB_MIN(deposits_by_key, &deposits->by_key);
        while (deposit) {
            struct deposit *next = RB_NEXT(deposits_by_key, NULL, deposit);
            deposit->may_be_in_vault = false;
            if (deposit->descriptor < 0)
                forget(deposits, deposit);
            else if (deposit->kind == kind)
                mark_unsent(deposits, deposit);
            deposit = next;
        }
    }
    uv_mutex_unlock(&deposits->lock);
}

static void find_vault(struct deposits *deposits)
{
    struct claim claim = {.path = deposits->path, .timeout = ANSWER_TIMEOUT};
    gpupool_error *error = vault_claim(&claim);
    set_vault(deposits, claim.socket, claim.room,
              error ? error->message : "a new vault is being filled");
    if (!error) {
        uv_mutex_lock(&deposits->lock);
        deposits->status.fill_count++;
        uv_mutex_unlock(&deposits->lock);
    }
    error_free(error);
}

static bool has_shortfall(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->lock);
    bool has_one = deposits->status.shortfall[0] != '\0';
    uv_mutex_unlock(&deposits->lock);
    return has_one;
}

static void keep_vault_filled(void *argument)
{
    struct deposits *deposits = argument;
    while (!deposits->is_ending) {
        if (deposits->socket < 0)
            find_vault(deposits);
        flush(deposits);
        deposits->round_count++;

        /* Nothing tells of a new socket file, so it looks again and again. */
        struct pollfd watched[] = {{deposits->socket, POLLRDHUP, 0},
                                   {deposits->wake_signal, POLLIN, 0}};
        (void)poll(watched, COUNT_OF(watched), has_shortfall(deposits) ? RETRY_MS : -1);
        (void)eventfd_read(deposits->wake_signal, &(eventfd_t){0});
        if (watched[0].revents) {
            set_vault(deposits, -1, 0, VAULT_GONE);
            begin_fill(deposits);
        }
    }
}

/* ---- The start ---- */

static gpupool_error *add_found(void *state, uint64_t key, uint64_t number, int descriptor)
{
    struct deposits *deposits = state;
    struct deposit *deposit = malloc(sizeof *deposit);
    if (!deposit) {
        close(descriptor);
        return error_no_memory();
    }
    *deposit = (struct deposit){.key = key,
                                .descriptor = descriptor,
                                .kind = number == DEPOSIT_JOURNAL ? DEPOSIT_JOURNAL : DEPOSIT_PLAIN,
                                .may_be_in_vault = true};
    if (RB_INSERT(deposits_by_key, &deposits->by_key, deposit)) {
        close(descriptor);
        free(deposit);
        return error_new(STATUS_PROTOCOL_ERROR, "the vault lists a key twice");
    }
    deposits->status.count++;
    return NULL;
}

static void drop_unclaimed(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->lock);
    struct deposit *deposit = RB_MIN(deposits_by_key, &deposits->by_key);
    while (deposit) {
        struct deposit *next = RB_NEXT(deposits_by_key, NULL, deposit);
        if (!deposit->is_claimed && deposit->descriptor >= 0)
            close(take_back(deposits, deposit));
        deposit = next;
    }
    uv_mutex_unlock(&deposits->lock);
}

/* For a vault that no longer has them. */
static void forget_found(struct deposits *deposits)
{
    drop_unclaimed(deposits);
    begin_fill(deposits);
}

static gpupool_error *take_copies(struct deposits *deposits, silence_hook *on_silence)
{
    struct claim claim = {.path = deposits->path,
                          .take_item = add_found,
                          .state = deposits,
                          .timeout = FIRST_CLAIM_TIMEOUT,
                          .on_silence = on_silence};
    gpupool_error *error = vault_claim(&claim);
    if (error && !error_is(error, STATUS_NOT_FOUND))
        return error;
    set_vault(deposits, claim.socket, claim.room, error ? error->message : "");
    /* A vault that went half-way through its list has left too little to restore. */
    if (error)
        forget_found(deposits);
    else
        deposits->missed_count = claim.missed_count;
    error_free(error);
    return NULL;
}

gpupool_error *deposits_open(const char *path, silence_hook *on_silence, struct deposits **out)
{
    struct deposits *deposits = calloc(1, sizeof *deposits);
    if (!deposits)
        return error_no_memory();
    deposits->path = path;
    deposits->socket = -1;
    deposits->wake_signal = eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK);
    TAILQ_INIT(&deposits->unsent);
    uv_mutex_init(&deposits->conversation);
    uv_mutex_init(&deposits->lock);
    gpupool_error *error =
        deposits->wake_signal < 0 ? error_no_memory() : take_copies(deposits, on_silence);
    if (error)
        deposits_close(deposits);
    else
        *out = deposits;
    return error;
}

uint64_t deposits_missed_count(const struct deposits *deposits)
{
    return deposits->missed_count;
}

void deposits_discard_found(struct deposits *deposits)
{
    forget_found(deposits);
    uv_mutex_lock(&deposits->conversation);
    say(deposits, VAULT_CLEAR);
    uv_mutex_unlock(&deposits->conversation);
}

uint64_t deposits_journal_after(struct deposits *deposits, uint64_t key)
{
    uv_mutex_lock(&deposits->lock);
    struct deposit *next =
        RB_NFIND(deposits_by_key, &deposits->by_key, &(struct deposit){.key = key});
    while (next && (next->key == key || next->kind != DEPOSIT_JOURNAL || next->descriptor < 0))
        next = RB_NEXT(deposits_by_key, NULL, next);
    uint64_t next_key = next ? next->key : 0;
    uv_mutex_unlock(&deposits->lock);
    return next_key;
}

static int look_up(struct deposits *deposits, uint64_t key, bool claims)
{
    uv_mutex_lock(&deposits->lock);
    struct deposit *deposit = find(deposits, key);
    if (deposit && claims)
        deposit->is_claimed = true;
    int descriptor = deposit ? deposit->descriptor : -1;
    uv_mutex_unlock(&deposits->lock);
    return descriptor;
}

int deposits_find(struct deposits *deposits, uint64_t key)
{
    return look_up(deposits, key, false);
}

int deposits_claim(struct deposits *deposits, uint64_t key)
{
    return look_up(deposits, key, true);
}

void deposits_suspend_keep(struct deposits *deposits)
{
    (void)say_last(deposits, VAULT_SUSPEND);
}

gpupool_error *deposits_start(struct deposits *deposits, uint64_t needed_room)
{
    deposits->needed_room = needed_room;
    drop_unclaimed(deposits);
    deposits->is_started = true;
    if (uv_thread_create(&deposits->thread, keep_vault_filled, deposits) != 0) {
        deposits->is_started = false;
        return error_no_thread();
    }
    flush(deposits);
    return NULL;
}

/* ---- While the daemon serves ---- */

gpupool_error *deposits_put(struct deposits *deposits, enum deposit_kind kind, int descriptor,
                            uint64_t *out_key)
{
    struct deposit *deposit = malloc(sizeof *deposit);
    if (!deposit)
        return error_no_memory();
    *deposit = (struct deposit){.descriptor = descriptor, .kind = kind, .is_claimed = true};
    uv_mutex_lock(&deposits->lock);
    /* Keys are random, so that one which a journal has and the vault lacks never comes back. */
    do
        deposit->key = random_u64();
    while (deposit->key == 0 || RB_INSERT(deposits_by_key, &deposits->by_key, deposit));
    *out_key = deposit->key;
    deposits->status.count++;
    mark_unsent(deposits, deposit);
    uv_mutex_unlock(&deposits->lock);
    flush(deposits);
    return NULL;
}

int deposits_replace(struct deposits *deposits, uint64_t key, int descriptor)
{
    uv_mutex_lock(&deposits->lock);
    struct deposit *deposit = find(deposits, key);
    int old = deposit->descriptor;
    deposit->descriptor = descriptor;
    mark_unsent(deposits, deposit);
    uv_mutex_unlock(&deposits->lock);
    flush(deposits);
    return old;
}

static int take_back_key(struct deposits *deposits, uint64_t key)
{
    uv_mutex_lock(&deposits->lock);
    int descriptor = take_back(deposits, find(deposits, key));
    uv_mutex_unlock(&deposits->lock);
    return descriptor;
}

int deposits_take_back(struct deposits *deposits, uint64_t key)
{
    int descriptor = take_back_key(deposits, key);
    flush(deposits);
    return descriptor;
}

int deposits_take_back_later(struct deposits *deposits, uint64_t key)
{
    int descriptor = take_back_key(deposits, key);
    wake_thread(deposits);
    return descriptor;
}

struct deposits_status deposits_status(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->lock);
    struct deposits_status status = deposits->status;
    /* The thread may have yet to notice. */
    if (has_hung_up(deposits)) {
        status.has_vault = false;
        text_copy(status.shortfall, sizeof status.shortfall, VAULT_GONE);
    }
    if (!status.shortfall[0] && deposits->room < deposits->needed_room)
        (void)snprintf(status.shortfall, sizeof status.shortfall,
                       "the vault can keep %" PRIu64
                       " descriptors, and the devices may need %" PRIu64 "; raise its ulimit -n",
                       deposits->room, deposits->needed_room);
    uv_mutex_unlock(&deposits->lock);
    return status;
}

/* ---- The end ---- */

void deposits_catch_up(struct deposits *deposits)
{
    /* The round that is under way may have begun before the vault came. */
    uint64_t enough = deposits->round_count + 2;
    while (deposits->is_started && !deposits->is_ending && deposits->round_count < enough &&
           deposits_status(deposits).shortfall[0]) {
        wake_thread(deposits);
        uv_sleep(1);
    }
}

bool deposits_vault_is_silent(struct deposits *deposits)
{
    uv_mutex_lock(&deposits->conversation);
    if (deposits->awaits_answer)
        (void)take_answer(deposits);
    /* No deposit has the key 0, so this drops nothing. */
    if (!deposits->awaits_answer)
        say(deposits, VAULT_DROP);
    bool has_no_answer = is_silent(deposits);
    uv_mutex_unlock(&deposits->conversation);
    return has_no_answer;
}

bool deposits_discard(struct deposits *deposits)
{
    return say_last(deposits, VAULT_CLEAR);
}

void deposits_close(struct deposits *deposits)
{
    if (!deposits)
        return;
    deposits->is_ending = true;
    if (deposits->is_started) {
        wake_thread(deposits);
        uv_thread_join(&deposits->thread);
    }
    while (!RB_EMPTY(&deposits->by_key)) {
        struct deposit *deposit = RB_ROOT(&deposits->by_key);
        if (deposit->descriptor >= 0)
            close(deposit->descriptor);
        forget(deposits, deposit);
    }
    if (deposits->socket >= 0)
        close(deposits->socket);
    if (deposits->wake_signal >= 0)
        close(deposits->wake_signal);
    uv_mutex_destroy(&deposits->conversation);
    uv_mutex_destroy(&deposits->lock);
    free(deposits);
}
