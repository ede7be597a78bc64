#include "server/log.h"

#include <stdarg.h>
#include <stdio.h>

#include "common/text.h"
#include "common/units.h"

void log_line(enum log_level level, const char *format, ...)
{
    static const char *const names[] = {"info", "warning", "error"};
    char text[2048];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);

    flockfile(stderr);
    (void)fprintf(stderr, "%s %s: ", format_time(wall_ns()).text, names[level]);
    text_print_safely(stderr, text);
    (void)fputc('\n', stderr);
    funlockfile(stderr);
}

void log_event(const char *event, const struct log_field *fields, size_t count)
{
    (void)event, (void)fields, (void)count;
}
