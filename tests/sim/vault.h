/* A vault, and a stand-in for the daemon's side of it, which is server/vault/deposits.h. A thread
 * can be overtaken, or killed, before and after each message. */
#pragma once

#include "tests/sim/sim.h"

/* A new daemon takes a copy of all that the vault has. */
struct deposits *vault_meet_daemon(void);

uint64_t vault_count(void);
/* It changes whenever what the vault has does. */
uint64_t vault_change_count(void);
/* The vault has a copy of each of the daemon's deposits, and nothing else. */
void expect_vault_in_step(void);

/* While there is no daemon: closes one that is no journal, and tells the model. */
void vault_lose_one(void);
void vault_clear(void);
