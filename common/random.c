#include "common/random.h"

#include <errno.h>
#include <sys/random.h>

#include "common/base.h"

uint64_t random_u64(void)
{
    /* The kernel never cuts short a read of up to 256 bytes. */
    static _Thread_local uint64_t unused[32];
    static _Thread_local size_t left;
    if (left == 0) {
        while (getrandom(unused, sizeof unused, 0) < 0 && errno == EINTR) {
        }
        left = COUNT_OF(unused);
    }
    return unused[--left];
}
