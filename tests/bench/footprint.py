"""How much more memory each side needs while 4 GiB are written and read."""

from pathlib import Path

from bench.harness.results import Results
from bench.harness.workers import Stage, need_memory
from support.paths import GIB, MIB
from support.processes import status_bytes

SIZE = 4 * GIB

with Results(__file__) as results, Stage() as stage, results.optional("A 4 GiB copy"):
    need_memory(2 * SIZE + GIB)
    daemon = stage.host_daemon(SIZE + GIB)
    client = stage.library(daemon)
    # Both ends are resident, and no copy has left buffers behind that would go uncounted.
    client.ask("warm", SIZE)
    sides = {"client": client.process, "daemon": daemon.process}
    before = {}
    for side, process in sides.items():
        Path(f"/proc/{process.pid}/clear_refs").write_text("5")  # Resets the peak.
        before[side] = status_bytes(process.pid, "VmRSS")
    client.ask("write")
    client.ask("read")
    for side, process in sides.items():
        extra = (status_bytes(process.pid, "VmHWM") - before[side]) / MIB
        results.amount(f"Extra memory for a 4 GiB copy, {side}", "MiB", [extra], ("<=", 64))
