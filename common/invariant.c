#include "common/invariant.h"

#include <stdio.h>
#include <stdlib.h>
#include <sys/syscall.h>

void invariant_failed(const char *condition, const char *file, int line)
{
    (void)fprintf(stderr, "%s:%d: this invariant does not hold: %s\n", file, line, condition);
    abort();
}

pid_t thread_id(void)
{
    return (pid_t)syscall(SYS_gettid);
}
