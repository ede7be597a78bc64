"""Draws docs/top.svg from what `gpupool top` prints to a terminal, on simulated GPUs.

./run build && pip install rich && PYTHONPATH=build/python python3 tools/top_picture.py
"""

import contextlib
import io
import os
import pty
import re
import subprocess
import tempfile
import termios
from collections.abc import Iterator
from pathlib import Path

from rich.console import CONSOLE_SVG_FORMAT, Console
from rich.text import Text

import gpupool

ROOT = Path(__file__).resolve().parents[1]
BUILD = Path(os.environ.get("GPUPOOL_BUILD", ROOT / "build")).resolve()
SERVER = "unix:gpupool.sock"
ROWS, COLUMNS, FRAMES = 40, 96, 70
FRAME_START, FRAME_END = b"\x1b[H", b"\x1b[J"
GIB = 1 << 30


@contextlib.contextmanager
def simulated_daemon() -> Iterator[None]:
    command = [str(BUILD / "bin/gpupoold"), "--listen", SERVER, "--simulate", "h100,t4"]
    with subprocess.Popen(command, env={}, stderr=subprocess.PIPE, text=True) as daemon:
        try:
            if not any("is ready" in line for line in daemon.stderr or ()):
                raise SystemExit("the daemon did not start")
            yield
        finally:
            daemon.terminate()


def frames_of_top() -> Iterator[str]:
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (ROWS, COLUMNS))
    command = [str(BUILD / "bin/gpupool"), "top", "--server", SERVER, "--interval", "200ms"]
    settings = {"TERM": "xterm-256color", "LC_ALL": "C.UTF-8"}
    with subprocess.Popen(command, env=settings, stdin=theirs, stdout=theirs) as top:
        os.close(theirs)
        try:
            unread = b""
            for _ in range(FRAMES):
                while FRAME_END not in unread:
                    unread += os.read(ours, 1 << 16)
                frame, _, unread = unread.partition(FRAME_END)
                yield frame.partition(FRAME_START)[2].decode().replace("\r", "")
        finally:
            top.kill()


def last_frame(client: gpupool.Client) -> str:
    """Loads a model, grows and shrinks a cache and reserves for a job, while top watches."""
    h100, t4 = client.devices()

    def labels(program: str, pid: int) -> dict[str, str]:
        return {"host": "node-1", "program": program, "pid": str(pid)}

    worker = h100.lease(labels=labels("serve.py", 4101))
    router = h100.lease(labels=labels("kv-spill", 4188))
    with t4.lease() as loader, loader.open_name("whisper-large", "create") as name:
        name.seal([loader.alloc(3 * GIB)], evictable=True)
    kept: list[object] = [h100.lease(reserve_bytes=20 * GIB, external=True)]
    cache: list[gpupool.Buffer] = []
    for number, frame in enumerate(frames_of_top(), start=1):
        if number == FRAMES:
            return frame
        if number == 4:
            kept.append(worker.alloc(15 * GIB))
        if number == 30:
            kept.append(t4.lease(labels=labels("embed.py", 4230)).alloc(5 * GIB))
        if 10 <= number < 38 or 54 <= number < 60:
            cache.append(router.alloc(GIB))
        if 40 <= number < 54:
            cache.pop().close()
    raise SystemExit("top ended early")


def main() -> None:
    with (
        tempfile.TemporaryDirectory() as folder,
        contextlib.chdir(folder),
        simulated_daemon(),
        gpupool.connect(SERVER) as client,
    ):
        frame = last_frame(client)
    console = Console(file=io.StringIO(), record=True, width=COLUMNS)
    console.print(Text.from_ansi(frame))
    # The picture must fetch nothing, so it uses the reader's own fonts.
    template = re.sub(r"@font-face {{.*?}}", "", CONSOLE_SVG_FORMAT, flags=re.S)
    template = template.replace("Fira Code", "DejaVu Sans Mono, Menlo, Consolas")
    template = template.replace("arial", "sans-serif")
    console.save_svg(str(ROOT / "docs/top.svg"), title="gpupool top", code_format=template)


if __name__ == "__main__":
    main()
