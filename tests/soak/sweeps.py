"""Fails the Nth driver call and the Nth allocation, in the daemon and in the library, for every N
that a tour of all operations reaches."""

import contextlib
import functools
import random
import re
import sys
import time
import traceback
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import grpc

from support import soak
from support.paths import BUILD, MIB
from support.processes import Daemon, check, fake_driver, run, wait_until
from support.wire import error_info, span

PROGRAMS = {"daemon": BUILD / "tests/swept_daemon", "client": BUILD / "tests/swept_client"}
GPUS, DEVICES = "t4:256MiB,t4:256MiB", ("0", "1")
SERVING = 1
OUT_OF_MEMORY, ORDINARY, STICKY, NVML_ORDINARY, NVML_LOST = 2, 304, 700, 999, 15
ALLOCATING = re.compile("cuMem(Create|HostAlloc|AllocManaged)$")
# When one of these fails, the driver keeps something that nobody can take back.
GIVING_BACK = re.compile("Release|Free|Unmap|Unregister|Destroy|Shutdown|Pop")
# Memory that may not have been cleared is set aside for good, and a client keeps a mapping that
# work may still be using.
CLEARING = re.compile("Memset|Synchronize|SetCurrent|PushCurrent", re.I)
# The log has one block for each kind of event.
KEPT_FOR_GOOD = "kind_of "


@dataclass(frozen=True)
class Fault:
    side: str
    function: str
    when: str
    code: int = 0

    def __str__(self) -> str:
        return f"{self.side}:{self.function}:{self.when}:{self.code}"

    @property
    def is_fatal(self) -> bool:
        return self.code in (STICKY, NVML_LOST)

    @property
    def kind(self) -> str:
        if self.function == "malloc":
            return f"{self.side} malloc{' from N on' if '+' in self.when else ''}"
        return f"{self.side} driver{' sticky' if self.is_fatal else ''}"

    @property
    def may_strand(self) -> bool:
        """Whether the driver may be left with something."""
        name = self.function
        return self.is_fatal or bool(GIVING_BACK.search(name) or CLEARING.search(name))

    def settings(self, side: str, folder: Path) -> dict[str, object]:
        result = fake_driver(GPUS, SOAK_TRACE=folder / side)
        if self.side == "client" and self.function != "malloc":
            result["SOAK_SPARE_DRIVER"] = 1
        if side == self.side and self.function == "malloc":
            result["SOAK_FAIL_MALLOC"] = self.when
        elif side == self.side:
            result["FAKE_CUDA_FAULTS"] = f"{self.function}:{self.when}:{self.code}"
        return dict(result)


def trace(folder: Path, side: str) -> list[list[str]]:
    path = folder / side
    return [line.split() for line in path.read_text().split("\n")[:-1]] if path.exists() else []


def failures(folder: Path, side: str) -> list[str]:
    return [result for name, result in trace(folder, side) if result != "0" and name != "leak"]


@functools.cache
def source_of(side: str, address: str) -> str:
    return str(check("addr2line", "-fpse", PROGRAMS[side], address).strip())


class Case:
    def __init__(self, fault: Fault, folder: Path) -> None:
        self.fault, self.folder = fault, folder
        self.daemon = Daemon(folder, ["--headroom=0"], fault.settings("daemon", folder))
        self.daemon.command[0] = str(PROGRAMS["daemon"])
        self.errors: list[str] = []

    @property
    def has_struck(self) -> bool:
        return bool(failures(self.folder, self.fault.side))

    @property
    def has_lost_gpu(self) -> bool:
        return self.fault.side == "daemon" and self.fault.is_fatal and self.has_struck

    def start(self) -> bool:
        try:
            self.daemon.start()
        except AssertionError:
            assert self.has_struck and self.daemon.process.returncode == 1, self.daemon.log
            assert self.daemon.log.strip(), "it gave no reason"
            return False
        return True

    def tour(self) -> None:
        result = run(
            *(PROGRAMS["client"], "tour"),
            GPUPOOL_SERVERS=self.daemon.address,
            GPUPOOL_TTL="10m",
            GPUPOOL_TIMEOUT="30s",
            **self.fault.settings("client", self.folder),
        )
        (self.folder / "daemon.over").touch()
        self.errors = result.stdout.splitlines()
        assert result.returncode == 0, f"status {result.returncode}: {result.stderr}"
        assert self.has_struck or not self.errors, "errors without a fault"
        for word in ("DEADLINE_EXCEEDED", "PROTOCOL_ERROR", "error UNKNOWN"):
            assert word not in result.stdout, word
        assert "stranded" not in result.stdout or "+" in self.fault.when, "a block is stranded"
        self.check_driver("client", result.stderr)
        assert all(line.startswith("fake_cuda:") for line in result.stderr.splitlines())

    def check_driver(self, side: str, complaints: str) -> None:
        is_excused = side == self.fault.side and self.fault.may_strand
        assert "fake_cuda: violation" not in complaints, complaints
        assert is_excused or "fake_cuda:" not in complaints, complaints
        left = [source_of(side, at) for name, at in trace(self.folder, side) if name == "leak"]
        leaks = [source for source in left if not source.startswith(KEPT_FOR_GOOD)]
        assert not leaks, f"the {side} leaks from {leaks}"

    def despite_fault(self, action: Callable[[], Any]) -> Any:
        """The fault may strike the script's own calls."""
        had_struck = self.has_struck
        try:
            return action()
        except grpc.RpcError as error:
            assert self.has_struck and not had_struck, error
            assert error_info(error).reason
        return None if self.has_lost_gpu else action()

    def working_devices(self) -> list[str]:
        found = [device.properties for device in self.daemon.api.ListDevices().devices]
        return [str(device.index) for device in found if not device.unavailable_reason]

    def take_witness(self) -> int | None:
        """A lease that the tour leaves alone, if the daemon can give one."""
        with contextlib.suppress(grpc.RpcError):
            return int(self.daemon.api.lease(device="0"))
        assert self.has_struck
        return None

    def check_loss(self, witness: int | None) -> None:
        api = self.daemon.api
        # NVML speaks of one GPU, and a sticky error is the whole process's.
        most = 1 if self.fault.code == NVML_LOST else 0
        wait_until(lambda: len(self.working_devices()) <= most, "an unavailable_reason", 20)
        if witness:
            assert api.Check(service="liveness").status != SERVING
            is_lost = api.RenewLeases(lease_ids=[witness]).lost_lease_ids == [witness]
            assert is_lost == ("0" not in self.working_devices())
        assert self.working_devices() or api.Check().status != SERVING

    def tidy(self, witness: int | None) -> None:
        """What a failed call has left is the client's, and would end with its TTL."""
        api = self.daemon.api
        left = [lease.id for lease in api.leases()]
        names = api.ListNames().names
        assert self.has_struck or (left, list(names)) == ([witness], []), (left, names)
        for lease in left:
            api.ReleaseLease(lease_id=lease)
        for name in api.ListNames().names:
            api.DeleteName(device=name.device, name=name.name)

    def audit(self) -> None:
        api = self.daemon.api
        for device in range(len(api.ListDevices().devices)):
            soak.check_empty(api, str(device), timeout=20)
        if self.has_lost_gpu or "0" not in self.working_devices():
            return
        assert api.Check(service="liveness").status == SERVING or self.has_lost_gpu
        lease = api.lease(device="0")
        try:
            block = api.allocate(lease, 2 * MIB)
            assert all(not any(piece.data[::97]) for piece in api.Read(ranges=[span(block)]))
        finally:
            api.ReleaseLease(lease_id=lease)
        api.TrimPool(device="0")
        reserved = sum(heap.reserved_bytes for heap in api.stats("0").heaps)
        assert reserved == 0 or self.fault.may_strand, api.stats("0")

    def go(self) -> None:
        if self.start():
            witness = self.take_witness()
            self.tour()
            if self.has_lost_gpu:
                self.check_loss(witness)
            self.despite_fault(lambda: self.tidy(witness))
            self.despite_fault(lambda: (self.tidy(None) if self.has_struck else None, self.audit()))
            assert self.daemon.process.poll() is None, self.daemon.log
            self.daemon.api.channel.close()
            self.daemon.stop(allow_leaks=True)
            self.check_driver("daemon", self.daemon.log)
        else:
            assert "fake_cuda: violation" not in self.daemon.log, self.daemon.log


def attempt(fault: Fault) -> tuple[str, str]:
    """The outcome, and for a failure its story."""
    with soak.scratch() as folder:
        case = Case(fault, folder)
        try:
            case.go()
        except Exception:
            story = [f"FAILED {fault}", traceback.format_exc(-1)[-1500:], *case.errors[:4]]
            if fault.function == "malloc":
                story += [source_of(fault.side, at) for at in failures(folder, fault.side)[:2]]
            return "failed", "\n".join(story)
        finally:
            case.daemon.kill()
        if not case.has_struck:
            return "were not reached", ""
        return "gave a clean error" if case.errors or not case.daemon.api else "were survived", ""


def count_calls(side: str, function: str) -> Counter[str]:
    """In a run whose fault never comes."""
    with soak.scratch() as folder:
        case = Case(Fault(side, function, str(10**9), ORDINARY), folder)
        try:
            case.go()
        finally:
            case.daemon.kill()
        return Counter(name for name, _ in trace(folder, side))


def all_faults() -> list[Fault]:
    faults = []
    for side in PROGRAMS:
        calls = count_calls(side, "cuInit")
        if side == "client":
            calls["malloc"] = count_calls(side, "malloc")["malloc"]
        assert calls["malloc"] and calls["cuMemMap"], "the tripwire sees nothing"
        for function, count in sorted(calls.items()):
            codes = [NVML_ORDINARY, NVML_LOST] if "nvml" in function else [ORDINARY, STICKY]
            codes += [OUT_OF_MEMORY] if ALLOCATING.match(function) else []
            for n in range(1, count + 1):
                if function == "malloc":
                    faults += [Fault(side, function, f"{n}{onward}") for onward in ("", "+")]
                else:
                    faults += [Fault(side, function, str(n), code) for code in codes]
    return faults


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--sample", type=int, help="how many faults of each kind; default: all")
    parser.add_argument("--only", default="", help="a regex for faults, as a failure prints them")
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    began = time.monotonic()

    faults = [fault for fault in all_faults() if re.match(options.only, str(fault))]
    total, seen = len(faults), Counter[str]()
    random.Random(options.seed).shuffle(faults)
    chosen = []
    for fault in faults:
        if seen[fault.kind] < (options.sample or total):
            seen[fault.kind] += 1
            chosen.append(fault)

    outcomes: Counter[str] = Counter()
    with ThreadPoolExecutor(options.jobs) as pool:
        for outcome, story in pool.map(attempt, chosen):
            outcomes[outcome] += 1
            if story:
                print(story, end="\n\n", flush=True)
    print(f"sweeps: {len(chosen):,} of {total:,} faults in {time.monotonic() - began:.0f} s")
    print(f"{soak.listed(seen)}\n{soak.listed(outcomes)}")
    return int(bool(outcomes["failed"]) or outcomes["were not reached"] == len(chosen))


if __name__ == "__main__":
    sys.exit(main())
