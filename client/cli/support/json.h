/* Builds the JSON that --json prints. Every field is set in the same way by every command. */
#pragma once

#include <jansson.h>
#include <stdint.h>

#include "common/error.h"

NEVER_NULL json_t *new_object(void);
NEVER_NULL json_t *new_array(void);

/* Text that is not UTF-8, such as some file names, is escaped as it would be for a terminal. */
NEVER_NULL json_t *text_json(const char *text);

void set_text(json_t *object, const char *key, const char *text);
void set_number(json_t *object, const char *key, uint64_t number);
void set_flag(json_t *object, const char *key, bool flag);

/* These two write GPUPOOL_UNLIMITED as null. */
void set_seconds(json_t *object, const char *key, uint64_t milliseconds);
void set_limit(json_t *object, const char *key, uint64_t number);
