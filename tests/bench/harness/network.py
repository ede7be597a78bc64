"""A network that has only loopback, since several peers listen on every interface."""

import ctypes
import fcntl
import functools
import os
import socket
import struct
from pathlib import Path

from bench.harness.workers import Skipped

CLONE_NEWUSER, CLONE_NEWNET, SIOCSIFFLAGS, IFF_UP = 0x10000000, 0x40000000, 0x8914, 1


@functools.cache
def isolate():
    """Moves this process there, with all that it starts from now on, so that gpupool, the baseline
    and the peers share one network. Nothing can be fetched afterwards."""
    user, group = os.geteuid(), os.getegid()
    if ctypes.CDLL(None, use_errno=True).unshare(CLONE_NEWNET | (CLONE_NEWUSER if user else 0)):
        raise Skipped(f"no network namespace can be made: {os.strerror(ctypes.get_errno())}")
    if user:
        Path("/proc/self/setgroups").write_text("deny")
        Path("/proc/self/uid_map").write_text(f"{user} {user} 1")
        Path("/proc/self/gid_map").write_text(f"{group} {group} 1")
    with socket.socket() as any_socket:
        fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
