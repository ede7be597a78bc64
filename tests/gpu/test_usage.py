"""gpupool run measures what its job takes through CUDA."""

import contextlib
import re
import signal
import subprocess
import sys

import pytest

from support.paths import CLI, GIB, MIB
from support.processes import environment, fake_driver, pause, wait_until
from support.python import check_python, package_settings
from support.trust import token_of, write_config

# It has a context, and runs each line of its input.
PROGRAM = """
import ctypes, gpupool, os, sys
cuda, out = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(out), 0) == 0
assert cuda.cuCtxSetCurrent(out) == 0
def take(size):
    assert cuda.cuMemAlloc_v2(ctypes.byref(out), ctypes.c_size_t(size)) == 0
for line in sys.stdin:
    exec(line)
    print(os.getpid(), flush=True)
os._exit(0)
"""
JOB = (sys.executable, "-c", PROGRAM)
CONTEXT_BYTES = 104 * MIB


def under_run(size, *flags):
    return (CLI, "run", "--reserve", size, *flags, "--")


class Machine:
    def __init__(self, launch, settings, stack, *flags):
        self.settings, self.stack = settings, stack
        self.daemon = launch("--backend", "cuda", "--metrics=127.0.0.1:0", *flags, **settings)
        self.api = self.daemon.api

    def start(self, *command, **settings):
        settings = self.settings | package_settings() | settings
        process = subprocess.Popen(
            list(map(str, command)),
            env=environment(GPUPOOL_SERVERS=self.daemon.address, **settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )
        self.stack.enter_context(process)
        self.stack.callback(process.kill)
        return process

    def lease_once(self, holds):
        return wait_until(lambda: next(filter(holds, self.api.leases()), None), "the report")


def tell(process, line):
    """Gives the process id of the job that has run the line."""
    print(line, file=process.stdin, flush=True)
    return int(process.stdout.readline())


def finish(process):
    """Gives what was said after the reservation was."""
    errors = process.communicate(timeout=60)[1]
    return [line for line in errors.splitlines() if " on device " not in line]


@pytest.fixture
def machines(launch, folder):
    with contextlib.ExitStack() as stack:
        simulated = fake_driver("t4", FAKE_CUDA_STATE=folder / "gpus")
        yield lambda *flags, settings=simulated: Machine(launch, settings, stack, *flags)


@pytest.fixture
def machine(machines):
    return machines()


def test_what_a_job_takes_and_maps_is_within_what_is_shown(
    backend, machines, cuda_settings, folder
):
    if backend == "host":
        pytest.skip("it is about a GPU")
    machine = machines(settings=cuda_settings | {"FAKE_CUDA_STATE": folder / "gpus"})
    job = machine.start(*under_run("3GiB"), *JOB)
    tell(job, "take(2**30)")
    before = machine.lease_once(lambda lease: lease.used_bytes > GIB).used_bytes
    tell(job, "block = gpupool.connect().device().lease().alloc(2**29, mapped=True)")
    lease = machine.lease_once(lambda lease: lease.uncertain_bytes)
    assert lease.uncertain_bytes == GIB // 2
    assert before - 16 * MIB < lease.used_bytes < before + GIB // 2 + 16 * MIB
    assert finish(job) == [] and job.returncode == 0


def test_use_is_shown_beside_the_reservation_and_a_strangers_is_not(machine):
    job = machine.start(*under_run("4GiB"), "sh", "-c", '"$@"; exit', "-", *JOB)
    stranger = machine.start(*JOB)
    tell(job, f"take({GIB - CONTEXT_BYTES})")
    tell(stranger, f"take({2 * GIB - CONTEXT_BYTES})")
    lease = machine.lease_once(lambda lease: lease.used_bytes == GIB)
    wait_until(lambda: machine.api.stats().promised_bytes == 3 * GIB)

    daemon = machine.daemon
    assert " 4GiB,used=1GiB " in daemon.cli("leases").stdout
    assert re.search(
        rf" 1GiB  lease {lease.id} +of its 4GiB .*command=sh", daemon.cli("top").stdout
    )
    wait_until(lambda: re.search(rf" 2GiB  process {stranger.pid} +py", daemon.cli("top").stdout))
    (device,) = daemon.json("top")["devices"]
    assert [found["id"] for found in device["measured_leases"]] == [lease.id]
    assert daemon.process.pid not in [found["pid"] for found in device["processes"]]
    metrics = daemon.metrics()
    assert metrics["gpupool_measured_reserve_bytes", None] == 4 * GIB
    assert metrics["gpupool_measured_used_bytes", None] == GIB
    assert finish(job) == [] and machine.api.stats().measured_used_bytes == 0


def test_an_overrun_is_told_once_and_the_job_goes_on(machine):
    job = machine.start(*under_run("1GiB"), *JOB)
    tell(job, f"take({2 * GIB - CONTEXT_BYTES})")
    machine.lease_once(lambda lease: lease.used_bytes == 2 * GIB)
    tell(job, "take(2**30)")
    lease = machine.lease_once(lambda lease: lease.used_bytes == 3 * GIB)
    assert "over its 1GiB" in machine.daemon.cli("top").stdout
    assert machine.daemon.metrics()["gpupool_overrun_bytes", None] == 2 * GIB
    (event,) = machine.daemon.json("events")["events"]
    assert (event["kind"], event["lease_id"], event["size_bytes"]) == ("overrun", lease.id, 2 * GIB)
    (line,) = finish(job)
    assert "overruns: it uses 1GiB more than the 1GiB" in line and job.returncode == 0
    wait_until(lambda: machine.daemon.log.count("lease_overrun") == 1)


def test_an_overrun_can_stop_the_job(machine):
    job = machine.start(*under_run("1GiB", "--on-overrun", "stop"), *JOB)
    tell(job, "take(2**30)")
    assert job.wait(60) == -signal.SIGTERM
    assert "stopping the command: it uses 104MiB more" in job.stderr.read()
    assert machine.api.leases() == [] and machine.api.stats().num_overruns == 1


def test_mapped_memory_stops_no_job_even_if_nvml_counts_it(machine):
    block = machine.api.allocate(machine.api.lease(), 4 * GIB, mappable=True)
    command = (*under_run("1GiB", "--on-overrun=stop"), *JOB)
    job = machine.start(*command, FAKE_CUDA_MODE="nvml-counts-imports")
    tell(job, f"block = gpupool.connect().device().lease().hold({block.id}, mapped=True)")
    lease = machine.lease_once(lambda lease: lease.uncertain_bytes == 4 * GIB)
    assert lease.used_bytes == CONTEXT_BYTES
    assert "used=104MiB..4.1GiB" in machine.daemon.cli("leases").stdout
    tell(job, "block.close()")
    machine.lease_once(lambda lease: lease.measured and not lease.uncertain_bytes)
    assert finish(job) == [] and job.returncode == 0


@pytest.mark.parametrize(
    "lease",
    [
        "gpupool.connect().device().lease(reserve_bytes=2**31)",
        "gpupool.connect(os.getenv('GPUPOOL_SERVERS')[:-4] + './sock').device().lease()",
    ],
)
def test_nor_does_memory_mapped_through_a_lease_that_is_no_child(machine, lease):
    command = (*under_run("1GiB", "--on-overrun=stop"), *JOB)
    job = machine.start(*command, FAKE_CUDA_MODE="nvml-counts-imports")
    tell(job, f"block = {lease}.alloc(2**31, mapped=True)")
    measured = machine.lease_once(lambda found: found.uncertain_bytes == 2 * GIB)
    assert measured.used_bytes < CONTEXT_BYTES + 16 * MIB
    assert not any(found.parent_lease_id for found in machine.api.leases())
    assert finish(job) == [] and job.returncode == 0


def test_a_job_out_of_nvmls_sight_is_pointed_out(machine):
    job = machine.start(*under_run("1GiB", "--on-overrun=stop"), "cat")
    tell(machine.start(*JOB), "take(2**31)")
    assert " reserves " in job.stderr.readline()
    assert "NVML has shown none of the command's processes" in job.stderr.readline()
    assert finish(job) == [] and job.returncode == 0


def test_a_run_within_a_run_counts_only_for_its_own_reservation(machine):
    job = machine.start(*under_run("256MiB", "--on-overrun=stop"), *under_run("2GiB"), *JOB)
    for step in (1, 2):
        tell(job, "take(2**29)")
        machine.lease_once(lambda lease, step=step: lease.used_bytes > step * 2**29)
    assert sorted(lease.measured for lease in machine.api.leases()) == [False, True]
    assert finish(job) == [] and job.returncode == 0


@pytest.mark.parametrize("mode", ["no-nvml", "no-process-sizes"])
def test_without_figures_the_estimate_stays(machine, mode):
    job = machine.start(*under_run("2GiB", "--on-overrun=stop"), *JOB, FAKE_CUDA_MODE=mode)
    tell(job, f"take({GIB - CONTEXT_BYTES})")
    assert " reserves " in job.stderr.readline()
    assert "an overrun may go unnoticed" in job.stderr.readline()
    wait_until(lambda: machine.api.stats().promised_bytes == GIB)
    assert not machine.api.leases()[0].measured


@pytest.mark.parametrize("hung", ["driver", "server"])
def test_a_hang_holds_up_no_signal(machine, folder, hung):
    faults = f"nvmlDeviceGetComputeRunningProcesses_v3:@{folder}/hold:hold"
    job = machine.start(*under_run("1GiB", "--timeout=1s"), *JOB, FAKE_CUDA_FAULTS=faults)
    tell(job, "pass")
    machine.lease_once(lambda lease: lease.measured)
    if hung == "driver":
        (folder / "hold").touch()
    else:
        pause(machine.daemon.process)
    # Long enough for the next measurement to have begun.
    tell(job, "import time; time.sleep(1.2)")
    job.terminate()
    assert job.wait(60) == -signal.SIGTERM


def test_a_user_sees_only_its_own_jobs_and_no_process(machines, folder):
    tenants = {"blue": {}, "green": {}, "eyes": {"role": "observer"}, "ops": {"role": "admin"}}
    machine = machines("--config", write_config(folder / "ini", tenants))
    tell(machine.start(*under_run("1GiB"), *JOB, GPUPOOL_TOKEN=token_of("blue")), "pass")

    def seen_by(tenant):
        program = """
            (info,) = gpupool.connect().servers()[0].devices
            print(len(info.measured_leases), len(info.processes))
        """
        return check_python(program, machine.daemon, GPUPOOL_TOKEN=token_of(tenant)).strip()

    wait_until(lambda: seen_by("ops") == "1 1")
    assert [seen_by(tenant) for tenant in ("blue", "green", "eyes")] == ["1 0", "0 0", "0 0"]


def test_a_program_can_report_for_itself(host):
    program = """
        with gpupool.connect().device().lease(reserve_bytes=8 << 20, external=True) as lease:
            block = lease.alloc(2 << 20)
            print(lease.report_usage(6 << 20), lease.report_usage(7 << 20))
            print(lease.device.leases()[0].used_bytes, lease.device.events()[0].kind)
    """
    assert check_python(program, host).split() == ["0", str(MIB), str(9 * MIB), "overrun"]


def test_a_stop_that_could_never_come_is_refused_or_pointed_out(host):
    words = ("run", "--reserve=1MiB", "--on-overrun=stop")
    assert host.cli(*words, "--remote", "true").returncode == 2
    assert "only the use of a GPU can be measured" in host.cli(*words, "true").stderr


def test_what_a_job_has_drawn_still_counts_against_device_memory(machines):
    machine = machines("--device-memory=3GiB")
    job = machine.start(*under_run("2GiB"), *JOB)
    tell(job, f"take({GIB - CONTEXT_BYTES})")
    machine.lease_once(lambda lease: lease.used_bytes == GIB)
    wait_until(lambda: machine.api.stats().promised_bytes == GIB)
    assert machine.api.stats().available_bytes == GIB
