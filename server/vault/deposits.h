/* The daemon's side of its vault: the descriptors that are to outlive it, each under a key.
 *
 * The daemon keeps a copy of each. So nothing here fails for lack of a vault: one that has died or
 * stalled is brought up to date as soon as that can be done.
 *
 * Any thread may call these. Those that tell the vault may wait for it, for a second at most, so
 * they are not called with a device locked. */
#pragma once

#include <stdint.h>

#include "common/error.h"
#include "server/vault/claim.h"

struct deposits;

/* The vault keeps this number with each descriptor, so it is part of the stored format. */
enum deposit_kind { DEPOSIT_PLAIN, DEPOSIT_JOURNAL };

/* ---- The start ---- */

/* Takes a copy of all that the vault has, once the last daemon has exited. It is no error if no
 * vault listens yet. Only deposits_discard_found changes the vault before deposits_start. */
gpupool_error *deposits_open(const char *path, silence_hook *on_silence, struct deposits **out);

/* How many of the vault's descriptors ulimit -n left no room for. */
uint64_t deposits_missed_count(const struct deposits *deposits);
/* Empties the vault at once, and forgets all that was found. */
void deposits_discard_found(struct deposits *deposits);

/* The next key of a journal that was found there, or 0. */
uint64_t deposits_journal_after(struct deposits *deposits, uint64_t key);
/* The descriptor under a key, or -1. It lasts until it is taken back. */
int deposits_find(struct deposits *deposits, uint64_t key);
/* The same, and it stays in the vault. All else that was found there goes with deposits_start. */
int deposits_claim(struct deposits *deposits, uint64_t key);

/* Instead of starting: has the vault keep all that it has, for however long. */
void deposits_suspend_keep(struct deposits *deposits);

/* `needed_room` is how many descriptors the devices may come to deposit. */
gpupool_error *deposits_start(struct deposits *deposits, uint64_t needed_room);

/* ---- While the daemon serves ---- */

/* The caller leaves the descriptor open until it takes it back. */
gpupool_error *deposits_put(struct deposits *deposits, enum deposit_kind kind, int descriptor,
                            uint64_t *out_key);
/* Swaps one for another in a single step, and returns the old one for the caller to close. */
int deposits_replace(struct deposits *deposits, uint64_t key, int descriptor);
/* Both return the descriptor, for the caller to close. After the first, the vault has closed its
 * copy, so the memory is free again. The second never waits. */
int deposits_take_back(struct deposits *deposits, uint64_t key);
int deposits_take_back_later(struct deposits *deposits, uint64_t key);

enum { SHORTFALL_BYTES = 400 };

struct deposits_status {
    bool has_vault;                  /* One is connected. */
    char shortfall[SHORTFALL_BYTES]; /* Why it may lack some of them, or empty. */
    uint64_t count, fill_count;
};

/* It never waits. */
struct deposits_status deposits_status(struct deposits *deposits);

/* ---- The end ---- */

/* Returns once a vault that listens by now has been found and filled, as far as it can be. */
void deposits_catch_up(struct deposits *deposits);
/* Whether a vault is there that does not answer. Asking changes nothing that it keeps. */
bool deposits_vault_is_silent(struct deposits *deposits);
/* Empties the vault, and tells it nothing more. False if it is silent: it then keeps everything
 * until it runs again. */
bool deposits_discard(struct deposits *deposits);
/* Closes the daemon's copies, and leaves the vault's. Takes NULL. */
void deposits_close(struct deposits *deposits);
