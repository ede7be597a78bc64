/* The daemon's log: one line an entry, on stderr. The client library never logs. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum log_level { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };

PRINTF_LIKE(2) void log_line(enum log_level level, const char *format, ...);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/* A field has text or, where that is NULL, a number. */
struct log_field {
    const char *key, *text;
    uint64_t number;
};

/* Records what befell a client. It never blocks, so it may be called under any lock. */
void log_event(const char *event, const struct log_field *fields, size_t count);
