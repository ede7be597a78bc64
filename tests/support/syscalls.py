"""What the module os lacks in conda-forge's Python, which is built for an old glibc."""

import ctypes
import os

MFD_CLOEXEC, MFD_ALLOW_SEALING = 1, 2
SYS_PIDFD_OPEN = 434

libc = ctypes.CDLL(None, use_errno=True)


def checked(result):
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result


def memfd_create(name, flags=MFD_CLOEXEC):
    return checked(libc.memfd_create(name.encode(), flags))


def pidfd_open(pid):
    return checked(libc.syscall(SYS_PIDFD_OPEN, pid, 0))
