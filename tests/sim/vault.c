#include "tests/sim/vault.h"

#include <unistd.h>

#include "tests/sim/process.h"
#include "tests/sim/survivors.h"

enum { MOST_DEPOSITS = 1024 };

struct deposit {
    uint64_t key;
    enum deposit_kind kind;
    int daemons, vaults; /* The two sides' descriptors, or -1. */
    bool is_claimed;
};

struct deposits {
    struct deposit items[MOST_DEPOSITS];
    size_t count;
    uint64_t last_key, change_count;
    bool is_started;
};

static struct deposits vault;

#define EACH_DEPOSIT(deposit) \
    for (struct deposit *deposit = vault.items; deposit < vault.items + vault.count; deposit++)

static struct deposit *find(uint64_t key)
{
    EACH_DEPOSIT (deposit)
        if (deposit->key == key)
            return deposit;
    return NULL;
}

static void forget(struct deposit *deposit)
{
    *deposit = vault.items[--vault.count];
}

/* ---- The vault's side ---- */

static void close_vaults(struct deposit *deposit)
{
    if (deposit->vaults >= 0)
        close(deposit->vaults);
    deposit->vaults = -1;
    vault.change_count++;
}

static void send_now(uint64_t key)
{
    struct deposit *deposit = find(key);
    close_vaults(deposit);
    if (deposit->daemons >= 0)
        deposit->vaults = descriptor_copy(deposit->daemons, true);
    else
        forget(deposit);
}

static void send_if_started(uint64_t key)
{
    if (!vault.is_started)
        return;
    thread_yield();
    send_now(key);
    thread_yield();
}

static bool is_in_step(const struct deposit *deposit)
{
    return deposit->daemons >= 0 && deposit->vaults >= 0 &&
           descriptors_are_copies(deposit->daemons, deposit->vaults);
}

struct deposits *vault_meet_daemon(void)
{
    for (size_t i = vault.count; i-- > 0;) {
        struct deposit *deposit = &vault.items[i];
        deposit->is_claimed = false;
        if (deposit->vaults >= 0)
            deposit->daemons = descriptor_copy(deposit->vaults, false);
        else
            forget(deposit);
    }
    vault.is_started = false;
    return &vault;
}

uint64_t vault_count(void)
{
    return vault.count;
}

uint64_t vault_change_count(void)
{
    return vault.change_count;
}

void expect_vault_in_step(void)
{
    EACH_DEPOSIT (deposit)
        EXPECT(is_in_step(deposit));
}

void vault_lose_one(void)
{
    struct deposit *deposit = &vault.items[below(vault.count)];
    if (deposit->kind == DEPOSIT_JOURNAL || deposit->vaults < 0)
        return;
    const struct extent *extent = descriptor_extent(deposit->vaults);
    if (extent)
        survivors_lose_memory(extent->served_at);
    else
        survivors_lose_connection(deposit->key);
    close_vaults(deposit);
}

void vault_clear(void)
{
    EACH_DEPOSIT (deposit)
        close_vaults(deposit);
    vault.count = 0;
}

/* ---- The daemon's side ---- */

uint64_t deposits_journal_after(struct deposits *deposits, uint64_t key)
{
    uint64_t next = 0;
    EXPECT(deposits == &vault);
    EACH_DEPOSIT (deposit)
        if (deposit->kind == DEPOSIT_JOURNAL && deposit->key > key &&
            (!next || deposit->key < next))
            next = deposit->key;
    return next;
}

int deposits_find(struct deposits *deposits, uint64_t key)
{
    EXPECT(deposits == &vault);
    const struct deposit *deposit = find(key);
    return deposit ? deposit->daemons : -1;
}

int deposits_claim(struct deposits *deposits, uint64_t key)
{
    struct deposit *deposit = find(key);
    if (deposit)
        deposit->is_claimed = true;
    return deposits_find(deposits, key);
}

gpupool_error *deposits_start(struct deposits *deposits, uint64_t needed_room)
{
    (void)needed_room;
    EACH_DEPOSIT (deposit)
        if (!deposit->is_claimed && deposit->daemons >= 0)
            close(deposits_take_back(deposits, deposit->key));
    vault.is_started = true;
    for (size_t i = vault.count; i-- > 0;)
        if (!is_in_step(&vault.items[i]))
            send_if_started(vault.items[i].key);
    return NULL;
}

gpupool_error *deposits_put(struct deposits *deposits, enum deposit_kind kind, int descriptor,
                            uint64_t *out_key)
{
    EXPECT(deposits == &vault && vault.count < MOST_DEPOSITS);
    if (malloc_fails())
        return error_no_memory();
    *out_key = ++vault.last_key;
    vault.items[vault.count++] = (struct deposit){*out_key, kind, descriptor, -1, true};
    send_if_started(*out_key);
    return NULL;
}

int deposits_replace(struct deposits *deposits, uint64_t key, int descriptor)
{
    int old = deposits_find(deposits, key);
    EXPECT(old >= 0);
    find(key)->daemons = descriptor;
    send_if_started(key);
    return old;
}

int deposits_take_back(struct deposits *deposits, uint64_t key)
{
    return deposits_replace(deposits, key, -1);
}

/* It must not wait, so the message is there at once. */
int deposits_take_back_later(struct deposits *deposits, uint64_t key)
{
    int old = deposits_find(deposits, key);
    EXPECT(old >= 0 && vault.is_started);
    find(key)->daemons = -1;
    send_now(key);
    return old;
}
