/* How an entry of the log is written. Whatever its texts hold, it is one line. */
#pragma once

#include "common/service/log.h"

/* It has a message, or else an event and its fields. */
struct log_entry {
    enum log_level level;
    const char *message, *event;
    const struct log_field *fields;
    size_t field_count;
};

/* The line with the time and its newline, from malloc, or NULL without memory. */
char *log_format_entry(enum log_format format, const struct log_entry *entry);
