/* Handles Ctrl-C and similar signals, for a command that has something to undo. */
#pragma once

#include "common/error.h"

/* From now on such a signal breaks a blocking system call and is noted, so that the command can
 * stop in good order. The program dies at a second signal, or 3 s after the first, since it may be
 * waiting for a hung server. A signal that it was started to ignore, as under nohup, stays
 * ignored. */
void interrupt_catch(void);

bool is_interrupted(void);

/* The same as an error, for TRY. */
gpupool_error *interrupt_check(void);

/* Notes a signal that has ended a child, so that interrupt_end dies of it too. */
void interrupt_note(int number);

/* If a signal was noted, dies of it, so that a shell's loop stops too. */
void interrupt_end(void);
