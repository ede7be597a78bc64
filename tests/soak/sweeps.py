"""Fails the Nth driver call and the Nth allocation, in the daemon and in the library, for every N
that a tour of all operations reaches."""

import contextlib
import functools
import random
import re
import signal
import sys
import time
from collections import Counter
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from queue import SimpleQueue
from typing import Any

import grpc

from support import soak
from support.paths import BUILD, MIB
from support.processes import Daemon, check, fake_driver, run, wait_until
from support.wire import Api

PROGRAMS = {"daemon": BUILD / "tests/swept_daemon", "client": BUILD / "tests/swept_client"}
GPUS = "t4:256MiB,t4:256MiB"
SERVING = 1
OUT_OF_MEMORY, ORDINARY, STICKY, NVML_ORDINARY, LOST = 2, 304, 700, 999, 15
# Work that cannot be waited for may land anywhere later, so the daemon gives that device up. Its
# memory then goes back to the driver under that work.
WAIT = "cuStreamSynchronize"
NVML_POLL = "nvmlDeviceGetMemoryInfo_v2"
# Allocations fail from N onward for one N in this many.
LASTING_STRIDE = 16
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
        return self.code in (STICKY, LOST) or self.function == WAIT

    @property
    def kind(self) -> str:
        if self.function == "malloc":
            return f"{self.side} malloc{' from N on' if '+' in self.when else ''}"
        return f"{self.side} driver{' fatal' if self.is_fatal else ''}"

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


def is_the_daemons(error: grpc.RpcError) -> bool:
    return "grpc-status-details-bin" in dict(error.trailing_metadata())


@functools.cache
def source_of(side: str, address: str) -> str:
    return str(check("addr2line", "-fpse", PROGRAMS[side], address).strip())


class Case:
    """A fault in the client uses the `sound` daemon, and one in the daemon has its own."""

    def __init__(self, fault: Fault, folder: Path, sound: Daemon) -> None:
        self.fault, self.folder, self.daemon = fault, folder, sound
        self.errors: list[str] = []
        if fault.side == "daemon":
            self.daemon = Daemon(folder, ["--headroom=0"], fault.settings("daemon", folder))
            self.daemon.command[0] = str(PROGRAMS["daemon"])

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
        for line in re.findall("^fake_cuda:.*", complaints, re.M):
            is_abandoned = self.fault.function == WAIT and " work " in line
            assert is_excused and (is_abandoned or "violation" not in line), line
        left = [source_of(side, at) for name, at in trace(self.folder, side) if name == "leak"]
        leaks = [source for source in left if not source.startswith(KEPT_FOR_GOOD)]
        assert not leaks, f"the {side} leaks from {leaks}"

    def despite_fault(self, action: Callable[[], Any]) -> Any:
        """The fault may strike the script's own calls, and fail one of them."""
        try:
            return action()
        except grpc.RpcError as error:
            assert self.has_struck and is_the_daemons(error), error
        if self.has_lost_gpu:
            self.check_loss(None)
        return action()

    def working_devices(self) -> list[str]:
        found = [device.properties for device in self.daemon.api.ListDevices().devices]
        return [str(device.index) for device in found if not device.unavailable_reason]

    def take_idle_lease(self) -> int | None:
        """A lease that the tour leaves alone, if the daemon can give one."""
        try:
            return int(self.daemon.api.lease(device="0"))
        except grpc.RpcError as error:
            assert self.has_struck
            if not is_the_daemons(error):
                self.connect_again()
        return None

    def connect_again(self) -> None:
        """The daemon had no memory for the script's connection, and grpcio would back off."""
        wait_until(lambda: "accept_failed" in self.daemon.log, "the cause in the log")
        self.daemon.api.channel.close()
        self.daemon.api = Api(self.daemon.address)

    def check_loss(self, idle_lease: int | None) -> None:
        api = self.daemon.api
        survivors = int(self.fault.code == ORDINARY)
        wait_until(lambda: len(self.working_devices()) <= survivors, "an unavailable_reason")
        if idle_lease:
            assert api.Check(service="liveness").status != SERVING, "it is still live"
            is_lost = bool(api.RenewLeases(lease_ids=[idle_lease]).lost_lease_ids)
            assert is_lost or "0" in self.working_devices(), "the lease is not lost"
        assert survivors or api.Check().status != SERVING, "it is still ready"

    def tidy(self) -> None:
        """What a failed call has left is the client's, and would end with its TTL."""
        api = self.daemon.api
        for lease in api.leases():
            api.ReleaseLease(lease_id=lease.id)
        for name in api.ListNames().names:
            api.DeleteName(device=name.device, name=name.name)
        soak.empty_cache(api)

    def audit(self) -> None:
        api = self.daemon.api
        self.tidy()
        for device in range(len(api.ListDevices().devices)):
            soak.check_empty(api, str(device))
        if "0" not in self.working_devices():
            assert self.has_struck
            return
        assert api.Check(service="liveness").status == SERVING or self.has_lost_gpu, "not live"
        lease = api.lease(device="0")
        try:
            block = api.allocate(lease, 2 * MIB)
            assert api.read(block) == bytes(2 * MIB)
        finally:
            api.ReleaseLease(lease_id=lease)
        api.TrimPool(device="0")
        reserved = sum(heap.reserved_bytes for heap in api.stats("0").heaps)
        is_excused = self.fault.side == "daemon" and self.fault.may_strand
        assert reserved == 0 or is_excused, api.stats("0")

    def use_daemon(self) -> None:
        idle_lease = self.take_idle_lease()
        self.tour()
        if self.has_lost_gpu:
            self.check_loss(idle_lease)
        left = self.despite_fault(self.daemon.api.leases)
        assert self.has_struck or [lease.id for lease in left] == [idle_lease], left
        self.despite_fault(self.audit)
        assert self.daemon.process.poll() is None, self.daemon.log

    def go(self) -> None:
        if self.fault.side == "client":
            try:
                return self.use_daemon()
            finally:
                self.tidy()
        try:
            if self.start():
                self.use_daemon()
                self.daemon.api.channel.close()
                self.daemon.process.terminate()
                assert self.daemon.process.wait(timeout=60) == 0, self.daemon.log[-1000:]
            self.check_driver("daemon", self.daemon.log)
        finally:
            self.daemon.kill()


def attempt(fault: Fault, sound_daemons: SimpleQueue[Daemon]) -> tuple[str, str]:
    """The outcome, and for a failure its story."""
    sound = sound_daemons.get()
    with soak.scratch() as folder:
        case = Case(fault, folder, sound)
        try:
            case.go()
        except Exception as error:
            story = [f"FAILED {fault}", f"{error!r:.1500}", *case.errors[:4]]
            if case.daemon.process.returncode not in (None, -signal.SIGKILL):
                story.append(case.daemon.log[-1500:])
            if fault.function == "malloc":
                story += [source_of(fault.side, at) for at in failures(folder, fault.side)[:2]]
            return "failed", "\n".join(story)
        finally:
            sound_daemons.put(sound)
        if not case.has_struck:
            return "were not reached", ""
        return "gave a clean error" if case.errors or not case.daemon.api else "were survived", ""


def count_calls(side: str, function: str, sound: Daemon) -> Counter[str]:
    """In a run whose fault never comes."""
    with soak.scratch() as folder:
        Case(Fault(side, function, str(10**9), ORDINARY), folder, sound).go()
        return Counter(name for name, _ in trace(folder, side) if name != "leak")


def faults_at(side: str, function: str, n: int, seed: int) -> list[Fault]:
    if function == "malloc":
        lasts = (n + seed) % LASTING_STRIDE == 0
        return [Fault(side, function, when) for when in (f"{n}", f"{n}+")[: 1 + lasts]]
    if function == NVML_POLL:
        return [Fault(side, function, f"{n}", NVML_ORDINARY), Fault(side, function, f"{n}+", LOST)]
    if function.startswith("nvml"):
        return [Fault(side, function, f"{n}", NVML_ORDINARY)]
    codes = [ORDINARY, STICKY, *([OUT_OF_MEMORY] if ALLOCATING.match(function) else [])]
    # The fake also counts what is no function, such as one kind of allocation.
    return [Fault(side, function, f"{n}", code) for code in codes if function.startswith("cu")]


def all_faults(sound: Daemon, seed: int) -> list[Fault]:
    faults = []
    for side in PROGRAMS:
        calls = count_calls(side, "cuInit", sound)
        if side == "client":
            calls["malloc"] = count_calls(side, "malloc", sound)["malloc"]
        assert calls["malloc"] and calls["cuMemMap"], "the tripwire sees nothing"
        for function, count in sorted(calls.items()):
            for n in range(1, count + 1):
                faults += faults_at(side, function, n, seed)
    return faults


def sample(faults: list[Fault], each: int | None, seed: int) -> list[Fault]:
    rng, kinds = random.Random(seed), sorted({fault.kind for fault in faults})
    groups = ([fault for fault in faults if fault.kind == kind] for kind in kinds)
    return [fault for group in groups for fault in rng.sample(group, len(group))[:each]]


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--sample", type=int, help="how many faults of each kind; default: all")
    parser.add_argument("--only", default="", help="a regex for faults, as a failure prints them")
    parser.add_argument("--jobs", type=int, default=4)
    options = parser.parse_args()
    began = time.monotonic()

    outcomes: Counter[str] = Counter()
    with contextlib.ExitStack() as stack:
        sound_daemons: SimpleQueue[Daemon] = SimpleQueue()
        for _ in range(options.jobs):
            sound = stack.enter_context(soak.serving("--headroom=0", **fake_driver(GPUS)))
            sound_daemons.put(sound)
        faults = [f for f in all_faults(sound, options.seed) if re.match(options.only, str(f))]
        chosen = sample(faults, options.sample, options.seed)
        pool = stack.enter_context(ThreadPoolExecutor(options.jobs))
        for outcome, story in pool.map(lambda fault: attempt(fault, sound_daemons), chosen):
            outcomes[outcome] += 1
            if story:
                print(story, end="\n\n", flush=True)
    print(f"sweeps: {len(chosen):,} of {len(faults):,} faults in {time.monotonic() - began:.0f} s")
    print(soak.listed(Counter(fault.kind for fault in chosen)), soak.listed(outcomes), sep="\n")
    return int(bool(outcomes["failed"]) or outcomes["were not reached"] == len(chosen))


if __name__ == "__main__":
    sys.exit(main())
