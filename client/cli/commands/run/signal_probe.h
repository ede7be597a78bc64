/* Finds out whether a signal that the launcher got was sent to the job as well.
 *
 * Ctrl-C goes to a whole process group, so the job has it already. A plain kill goes to the
 * launcher alone, and must be passed on. The signal itself does not say which it was. So the probe
 * is an idle process with the job's parent, process group, cgroup and command line: whoever signals
 * many processes hits both or neither. ps shows it as job-witness. */
#pragma once

#include "client/cli/commands/run/sent_signal.h"

struct signal_probe {
    pid_t pid;   /* 0 if there is none. */
    int channel; /* A struct sent_signal goes to the probe, and a bool comes back. */
};

/* Call it with every signal blocked. `command` is the job's first word, and points into this
 * program's own arguments. On failure it gives false and sets errno. */
bool signal_probe_start(struct signal_probe *probe, char *command);

/* Whether the probe got that signal too. It waits for up to SIGNAL_SPREAD. */
bool signal_probe_got(const struct signal_probe *probe, struct sent_signal sent);

void signal_probe_end(struct signal_probe *probe);
