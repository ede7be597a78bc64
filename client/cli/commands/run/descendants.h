/* The guardian's descendants, as /proc shows them. */
#pragma once

#include <stdbool.h>
#include <stddef.h>
#include <sys/types.h>

/* The guardian's name in ps and in /proc. */
#define GUARDIAN_NAME "job-guardian"

/* False if /proc is that of another PID namespace, whose numbers mean other processes here. */
bool has_own_proc(void);

bool is_descendant(pid_t pid);

/* The same, but false under another guardian: a gpupool run within the job has a reservation of its
 * own. */
bool is_in_own_job(pid_t pid);

/* Sends the signal to the command and to every other descendant, and gives how many there were.
 * `command` is 0 once the command has ended. */
size_t signal_descendants(pid_t command, int number);
