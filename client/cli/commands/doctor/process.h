/* Checks this process's settings, credentials and limits. The findings go into bug reports, so
 * none shows a secret, or a value that could be a secret in the wrong variable. */
#pragma once

#include "client/cli/commands/doctor/findings.h"
#include "client/cli/support/options.h"

/* Gives false if there is no use in connecting with these settings. */
bool check_process(struct findings *findings, const struct options *options);
