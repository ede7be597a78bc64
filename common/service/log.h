/* A service's log: one line an entry, on stderr. The client library never logs. */
#pragma once

#include <stddef.h>
#include <stdint.h>

#include "common/error.h"

enum log_level { LOG_LEVEL_INFO, LOG_LEVEL_WARNING, LOG_LEVEL_ERROR };

enum log_format { LOG_FORMAT_TEXT, LOG_FORMAT_JSON };

gpupool_error *log_format_parse(const char *text, enum log_format *out);

/* From here to log_stop a thread does the writing, so that a full pipe holds nobody else up. */
gpupool_error *log_start(enum log_format format);
void log_stop(void);

/* Waits until the line is written, unless stderr has been stuck for a second. */
PRINTF_LIKE(2) void log_line(enum log_level level, const char *format, ...);

#define log_info(...) log_line(LOG_LEVEL_INFO, __VA_ARGS__)
#define log_warning(...) log_line(LOG_LEVEL_WARNING, __VA_ARGS__)
#define log_error(...) log_line(LOG_LEVEL_ERROR, __VA_ARGS__)

/* A field has text or, where that is NULL, a number. */
struct log_field {
    const char *key, *text;
    uint64_t number;
};

/* Records what happened to a client. It never blocks, so it may be called under any lock. Each
 * event has a rate limit of its own for each value of the fields "tenant" and "reason". */
void log_event(const char *event, const struct log_field *fields, size_t count);
