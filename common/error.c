#include "common/error.h"

#include <stdarg.h>
#include <stdio.h>
#include <stdlib.h>
#include <string.h>
#include <sys/resource.h>

#include "common/text.h"

/* The message travels twice in a reply's trailer, once percent-encoded, and gRPC replaces a status
 * whose trailer passes 8 KiB. */
enum { MAX_TEXT_BYTES = 1400 };

static gpupool_error no_memory = {STATUS_OUT_OF_HOST_MEMORY, "out of host memory"};

gpupool_error *(error_no_memory)(void)
{
    return &no_memory;
}

gpupool_error *(error_no_thread)(void)
{
    char limit[24] = "unlimited";
    struct rlimit threads;
    if (getrlimit(RLIMIT_NPROC, &threads) == 0 && threads.rlim_cur != RLIM_INFINITY)
        (void)snprintf(limit, sizeof limit, "%llu", (unsigned long long)threads.rlim_cur);
    return error_new(STATUS_OUT_OF_HOST_MEMORY,
                     "cannot start a thread; ulimit -u is %s, and a cgroup's pids.max limits "
                     "threads too",
                     limit);
}

gpupool_error *(error_new)(enum status status, const char *format, ...)
{
    char text[MAX_TEXT_BYTES];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(text, sizeof text, format, arguments);
    va_end(arguments);
    text_drop_partial_character(text);

    size_t size = strlen(text) + 1;
    gpupool_error *error = malloc(sizeof *error + size);
    if (!error)
        return &no_memory;
    error->status = status;
    error->message = memcpy(error + 1, text, size);
    return error;
}

gpupool_error *(error_copy)(const gpupool_error *error)
{
    return error_new(error->status, "%s", error->message);
}

gpupool_error *error_wrap(gpupool_error *error, const char *format, ...)
{
    if (!error)
        return NULL;
    char context[MAX_TEXT_BYTES / 2];
    va_list arguments;
    va_start(arguments, format);
    (void)vsnprintf(context, sizeof context, format, arguments);
    va_end(arguments);
    text_drop_partial_character(context);

    gpupool_error *wrapped = error_new(error->status, "%s: %s", context, error->message);
    if (wrapped == &no_memory)
        return error;
    error_free(error);
    return wrapped;
}

gpupool_error *error_with_status(gpupool_error *error, enum status status)
{
    if (error && error->status != STATUS_OUT_OF_HOST_MEMORY)
        error->status = status;
    return error;
}

gpupool_error *error_first(gpupool_error *first, gpupool_error *second)
{
    if (!first)
        return second;
    error_free(second);
    return first;
}

void error_free(gpupool_error *error)
{
    /* Only an error from malloc has its message right behind it. The static one cannot be told by
     * its address, since a program and the library each have their own. */
    if (error && error->message == (const char *)(error + 1))
        free(error);
}

#define STATUS_NAME(name, code) #name,
static const char *const names[] = {STATUS_LIST(STATUS_NAME)};

const char *status_name(enum status status)
{
    return names[(unsigned)status < STATUS_COUNT ? status : STATUS_UNKNOWN];
}

enum status status_from_name(const char *name)
{
    for (int status = STATUS_OK + 1; status < STATUS_COUNT; status++)
        if (strcmp(name, names[status]) == 0)
            return (enum status)status;
    return STATUS_UNKNOWN;
}
