#include "server/base/time_slice.h"

/* These clash with <sched.h>, so this file includes nothing that brings it in. */
#include <linux/sched.h>
#include <linux/sched/types.h>
#include <sys/syscall.h>
#include <unistd.h>

/* The least that the kernel takes. */
enum { SLICE_NANOSECONDS = 100000 };

void time_slice_shorten(void)
{
    /* The thread keeps the policy and the niceness that it was started with. */
    struct sched_attr settings = {0};
    if (syscall(SYS_sched_getattr, 0, &settings, sizeof settings, 0) != 0 ||
        settings.sched_policy != SCHED_NORMAL)
        return;
    settings.sched_runtime = SLICE_NANOSECONDS;
    (void)syscall(SYS_sched_setattr, 0, &settings, 0);
}
