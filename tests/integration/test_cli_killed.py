"""A command that is killed while it writes files leaves none of them."""

import signal

import pytest

from support.paths import CLI, MIB
from support.processes import check, run, tool, wait_until

# Kills the process's whole group at a call. Like NFS, it may also refuse files without a name.
SHIM = r"""
#define _GNU_SOURCE
#include <errno.h>
#include <fcntl.h>
#include <signal.h>
#include <stdarg.h>
#include <stdlib.h>
#include <string.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <unistd.h>

static void die_at(const char *call)
{
    if (strcmp(getenv("DIE_AT"), call) == 0)
        kill(0, SIGKILL);
}

int open(const char *path, int flags, ...)
{
    va_list rest;
    va_start(rest, flags);
    int mode = va_arg(rest, int);
    va_end(rest);
    if ((flags & O_TMPFILE) == O_TMPFILE && *getenv("NAMES_ONLY"))
        return errno = EOPNOTSUPP, -1;
    return syscall(SYS_openat, AT_FDCWD, path, flags, mode);
}

ssize_t write(int fd, const void *bytes, size_t size)
{
    struct stat file;
    ssize_t count = syscall(SYS_write, fd, bytes, size);
    if (count > 0 && fstat(fd, &file) == 0 && S_ISREG(file.st_mode))
        die_at("write");
    return count;
}

int fsync(int fd)
{
    die_at("fsync");
    return syscall(SYS_fsync, fd);
}

int rename(const char *from, const char *to)
{
    die_at("rename");
    return syscall(SYS_renameat2, AT_FDCWD, from, AT_FDCWD, to, 0);
}
"""


@pytest.fixture(scope="module")
def shim(tmp_path_factory):
    library = tmp_path_factory.mktemp("shim") / "shim.so"
    check(tool("cc"), "-shared", "-fPIC", "-xc", "-", "-o", library, stdin_text=SHIM)
    return library


@pytest.fixture(params=["nameless files", "names only"])
def command(request, host, shim):
    def start(*words, die_at=""):
        return run(
            *("setsid", "env", f"LD_PRELOAD={shim}", CLI, *words),
            GPUPOOL_SERVERS=host.address,
            ASAN_OPTIONS="verify_asan_link_order=0",
            NAMES_ONLY="yes" if request.param == "names only" else "",
            DIE_AT=die_at,
        )

    return start


@pytest.fixture
def out(folder):
    (folder / "out").mkdir()
    return folder / "out"


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.mark.parametrize("old", [{}, {"file": b"old"}])
def test_a_killed_get_leaves_what_was_there(host, command, out, old):
    assert host.cli("put", "-", "--name", "model", stdin_text="x" * 17 * MIB).returncode == 0
    for name, data in old.items():
        (out / name).write_bytes(data)
    assert command("get", "model", out / "file", die_at="write").returncode == -signal.SIGKILL
    wait_until(lambda: len(list(out.iterdir())) == len(old), "the cleaning", timeout=10)
    assert contents(out) == old
    assert command("get", "model", out / "file").returncode == 0
    assert contents(out) == {"file": b"x" * 17 * MIB}


def test_a_map_that_is_killed_as_it_replaces_a_page_leaves_that_page(command, out):
    (out / "page").write_bytes(b"old")
    assert command("map", "--html", out / "page", die_at="rename").returncode == -signal.SIGKILL
    wait_until(lambda: len(list(out.iterdir())) == 1, "the cleaning", timeout=10)
    assert contents(out) == {"page": b"old"}


@pytest.mark.parametrize("name", ["init", "token"])
def test_killed_setup_leaves_nothing_in_the_way_of_another_try(command, out, name):
    words = {
        "init": ["init", out, "--host", "localhost"],
        "token": ["token", "vision", "--output", out / "vision.token"],
    }[name]
    assert command(*words, die_at="fsync").returncode == -signal.SIGKILL
    wait_until(lambda: not list(out.iterdir()), "the cleaning", timeout=10)
    assert command(*words).returncode == 0
    made = contents(out)
    assert made and all(made.values()) and not any(name.startswith(".") for name in made)
    assert "exists already" in command(*words).stderr
    assert contents(out) == made
