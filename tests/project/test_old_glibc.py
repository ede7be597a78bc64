"""A release is built against glibc 2.28, so a build on a newer one may call nothing newer."""

import re

from support.paths import BUILD, DAEMON
from support.processes import check

OLDEST = (2, 28)
# Older headers define these inline.
ONCE_INLINE = {"stat", "fstat", "lstat", "fstatat", "stat64", "fstat64", "lstat64"}


def glibc_symbols(*nm_arguments):
    found = re.findall(r"(\w+)@+GLIBC_([\d.]+)$", check("nm", "--dynamic", *nm_arguments), re.M)
    return [(name, tuple(map(int, version.split(".")))) for name, version in found]


def too_new(*programs):
    """glibc keeps each version of a function, so its oldest tells when the function came."""
    libraries = re.findall(r"=> (\S+/lib[cm]\.so\.6)", check("ldd", DAEMON))
    known = glibc_symbols("--defined-only", *libraries)
    old = {name for name, version in known if version <= OLDEST} | ONCE_INLINE
    used = glibc_symbols("--undefined-only", *programs)
    return {name for name, version in used if version > OLDEST and name not in old}


def test_the_product_calls_nothing_that_glibc_2_28_lacks():
    programs = [BUILD / "bin" / name for name in ("gpupoold", "gpupool", "gpupool-vault")]
    programs += [BUILD / "bin/gpupool-dra", BUILD / "lib/libgpupool.so"]
    programs += [*BUILD.glob("lib/gpupool/simulated/*.so*"), *BUILD.glob("python/gpupool/*.so")]
    assert too_new(*programs) == set()
