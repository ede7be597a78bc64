#include "client/cli/support/strings.h"

#include <stdio.h>
#include <stdlib.h>

char *text_of_va(const char *format, va_list arguments)
{
    char *text = NULL;
    if (vasprintf(&text, format, arguments) < 0)
        text = NULL;
    return or_exit(text);
}

char *text_of(const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *text = text_of_va(format, arguments);
    va_end(arguments);
    return text;
}

void text_join(char **list, const char *separator, const char *format, ...)
{
    va_list arguments;
    va_start(arguments, format);
    char *item = text_of_va(format, arguments);
    va_end(arguments);

    if (!*list) {
        *list = item;
        return;
    }
    char *longer = text_of("%s%s%s", *list, separator, item);
    free(*list);
    free(item);
    *list = longer;
}
