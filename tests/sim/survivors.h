/* What must outlast a crash. It carries the model from one daemon to the next, and compares it with
 * what that has restored. These come in this order. */
#pragma once

#include "tests/sim/model.h"

/* The daemon is about to be killed. */
void survivors_before_crash(void);

/* The next daemon cannot have what was at those addresses, or that mapping's connection. */
void survivors_lose_memory(struct interval served_at);
void survivors_lose_connection(uint64_t key);

/* The driver has refused some memory. It is lost only if this daemon goes on to change the vault,
 * and the last of these says whether any was. */
void survivors_forget_refusals(void);
void survivors_note_refusal(struct interval served_at);
bool survivors_lose_refused(void);

/* The least budget in which all that was live at the crash fits. */
uint64_t survivors_needed_bytes(enum heap_kind heap);

/* The new daemon is about to serve. Its restore began at that time of its lease clock. */
void survivors_after_restore(uint64_t began_at);
