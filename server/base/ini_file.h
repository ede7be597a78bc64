/* An INI text as people write it. */
#pragma once

#include "common/base.h"
#include "common/error.h"

/* The most that a file may have. One line may have all of it. */
#define MAX_INI_BYTES (4 * MIB)

/* A section's heading, or else a key and its value. */
struct ini_entry {
    char *heading;
    const char *key, *value;
    int line;
};

/* Cuts the text up. It stops at the first error, and puts "PATH:LINE" before it. */
gpupool_error *ini_read(const char *path, char *text,
                        gpupool_error *(*take)(void *state, const struct ini_entry *entry),
                        void *state);

/* In any letter case, and with _ or -. */
bool ini_key_is(const struct ini_entry *entry, const char *name);

gpupool_error *ini_unknown_key(const struct ini_entry *entry, const char *advice);
gpupool_error *ini_parse_switch(const char *value, bool *out);
