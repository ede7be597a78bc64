/* Makes strings of any length. Each comes from malloc, and the caller frees it. */
#pragma once

#include <stdarg.h>

#include "client/cli/support/or_exit.h"

/* The text that printf, or vprintf, would print. */
NEVER_NULL PRINTF_LIKE(1) char *text_of(const char *format, ...);
NEVER_NULL __attribute__((format(printf, 1, 0))) char *text_of_va(const char *format,
                                                                  va_list arguments);

/* Adds an item to a list, after a separator unless it is the first. A list without items is NULL.
 */
PRINTF_LIKE(3) void text_join(char **list, const char *separator, const char *format, ...);

static inline const char *text_or(const char *text, const char *if_null)
{
    return text ? text : if_null;
}
