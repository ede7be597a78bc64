#pragma once

#include <fcntl.h>
#include <unistd.h>

/* Opens whichever of the three is closed. Or a peer's socket could become stderr, and get the log.
 */
static inline void standard_descriptors_fill(void)
{
    int fd;
    do
        fd = open("/dev/null", O_RDWR);
    while (fd >= 0 && fd <= STDERR_FILENO);
    if (fd >= 0)
        close(fd);
}
