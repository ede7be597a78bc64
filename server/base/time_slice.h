/* How long the kernel lets a thread run before it looks for another. */
#pragma once

/* For a thread that many others wait for. It then gets its core back sooner on a busy machine, and
 * no larger a share of it. Linux ignores this before 6.12. */
void time_slice_shorten(void);
