"""Starts the wheel's programs. It is outside the package, which takes longer to import."""

import contextlib
import os
import signal
import sys
from typing import NoReturn


def _restore_locale() -> None:
    """In the C locale Python sets LC_CTYPE, which would reach the job of gpupool run."""
    with contextlib.suppress(OSError), open("/proc/self/environ", "rb") as file:
        given = [entry for entry in file.read().split(b"\0") if entry.startswith(b"LC_CTYPE=")]
        os.environ.pop("LC_CTYPE", None)
        if given:
            os.environb[b"LC_CTYPE"] = given[0].removeprefix(b"LC_CTYPE=")


def _become(program: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    _restore_locale()
    path = os.path.join(os.path.dirname(__file__), "gpupool", "bin", program)
    os.execv(path, [program, *sys.argv[1:]])


def gpupool() -> NoReturn:
    _become("gpupool")


def gpupoold() -> NoReturn:
    _become("gpupoold")


def gpupool_vault() -> NoReturn:
    _become("gpupool-vault")


def gpupool_dra() -> NoReturn:
    _become("gpupool-dra")
