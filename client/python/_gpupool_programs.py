"""Starts the wheel's programs. It is outside the package, which takes longer to import."""

import os
import signal
import sys
from typing import NoReturn


def _become(program: str) -> NoReturn:
    # Python ignores these two, and a program would inherit that.
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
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
