/* Long flags, for both programs. */
#pragma once

#include <getopt.h>

#include "common/error.h"
#include "common/manual/manual.h"

/* Each entry's `val` is this plus its index. The table has a flag "help", which -h stands for. */
enum { FIRST_FLAG = 256 };

/* `out` has room for an entry for each flag, and for the one that ends them. */
void flags_fill_table(const struct manual_flag *flags, struct option *out);

/* The next flag's index, with its value in optarg, or -1 after the last. A name must be written in
 * full: a script's abbreviation would break when a later flag began with it. */
gpupool_error *flags_next(int argc, char **argv, const struct option *table, int *out_index);
