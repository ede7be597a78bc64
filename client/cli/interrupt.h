/* Ctrl-C and its like, for a command that has something to undo. */
#pragma once

#include "common/error.h"

/* From now on such a signal breaks a blocking system call and makes interrupt_check fail. The
 * program dies at a second one, or after `seconds`, in case it is waiting for a hung server. A
 * signal that it was started to ignore, as under nohup, stays ignored. */
void interrupt_catch(unsigned seconds);

gpupool_error *interrupt_check(void);

/* For a forked child: the signals kill it again. */
void interrupt_forget(void);

/* A file to remove if a signal ends the program, or NULL. */
void interrupt_set_unfinished(const char *path);

/* Dies of the signal, if one came, so that a shell's loop stops too. */
void interrupt_end(void);
