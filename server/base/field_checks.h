/* Checks on a request's fields. Each gives INVALID_ARGUMENT, and `what` names the field. */
#pragma once

#include <stddef.h>

#include "common/error.h"

/* Text must be UTF-8, or a strict client would refuse every reply that echoes it. */
gpupool_error *check_text(const char *what, const char *text, size_t max_bytes);

gpupool_error *check_count(const char *what, size_t count, size_t most);
