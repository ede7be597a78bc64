/* The daemon's process: what it has open, and what the kernel takes back when it ends. */
#pragma once

#include "tests/sim/memory.h"

/* ---- Descriptors. Only a journal's is a real one, and close() takes them all. ---- */

/* Of that memory, or with NULL of a connection. */
int descriptor_open(struct extent *extent);
/* NULL for a connection or a journal. */
struct extent *descriptor_extent(int descriptor);
/* A copy that is the daemon's, or that is the vault's and so outlasts the daemon. */
int descriptor_copy(int descriptor, bool is_vaults);
/* Whether two are copies of one. */
bool descriptors_are_copies(int one, int other);
/* The daemon's. */
uint64_t descriptor_count(void);

/* Ends it wherever its threads are, as SIGKILL would. */
void process_end(void);
