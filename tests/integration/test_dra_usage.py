"""gpupool-dra reports what each claim's processes take through CUDA."""

import contextlib
import subprocess
import sys

import pytest

from support.paths import GIB, MIB
from support.processes import environment, run, wait_until
from support.python import package_settings
from support.wire import out_of_memory

PROGRAM = """
import ctypes, os, sys
cuda, out = ctypes.CDLL("libcuda.so.1"), ctypes.c_void_p()
assert cuda.cuInit(0) == cuda.cuDevicePrimaryCtxRetain(ctypes.byref(out), 0) == 0
assert cuda.cuCtxSetCurrent(out) == 0
assert cuda.cuMemAlloc_v2(ctypes.byref(out), ctypes.c_size_t(int(sys.argv[1]))) == 0
print(flush=True)
sys.stdin.read()
os._exit(0)
"""
CONTEXT_BYTES = 104 * MIB
OWN_MOUNTS = ("unshare", "--map-root-user", "--mount")


@contextlib.contextmanager
def using_cuda(dra, size, mounted):
    """A process that has this file mounted, as a container has its token."""
    if run(*OWN_MOUNTS, "true").returncode:
        pytest.skip("a mount namespace cannot be made here")
    (target := dra.folder / "mount point").touch()
    mount = ("sh", "-ec", 'mount --bind "$0" "$1"; shift; exec "$@"', mounted, target)
    settings = [f"{name}={value}" for name, value in package_settings().items()]
    with subprocess.Popen(
        [*OWN_MOUNTS, *mount, "env", *settings, sys.executable, "-c", PROGRAM, str(size)],
        env=environment(**dra.settings),
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    ) as process:
        assert process.stdout.readline()
        yield


def await_usage(dra, **wanted):
    def usage():
        leases = dra.admin().leases()
        return {each.labels["claim"]: each.used_bytes for each in leases if each.measured}

    wait_until(lambda: usage() == wanted, f"a usage of {wanted}")


def test_each_claim_is_charged_for_its_own_processes(make_dra, folder):
    dra = make_dra(gpus="t4", place=folder / "a node").start()
    busy, idle = dra.prepared("busy", "1Gi"), dra.prepared("idle", "1Gi")
    whole = wait_until(dra.capacity)
    # A pod can end a subPath in any way that it likes.
    lookalike = folder / "volume" / dra.token_path(idle).relative_to("/")
    lookalike.parent.mkdir(parents=True)
    lookalike.touch()
    token = dra.token_path(busy)
    with using_cuda(dra, 100 * MIB, token), using_cuda(dra, 200 * MIB, token):
        await_usage(dra, busy=300 * MIB + 2 * CONTEXT_BYTES, idle=0)
        wait_until(lambda: dra.capacity() >= whole - 8 * MIB)
        with using_cuda(dra, 2 * GIB, lookalike):
            wait_until(lambda: dra.capacity() <= whole - 2 * GIB)
            dra.await_audit()
            await_usage(dra, busy=300 * MIB + 2 * CONTEXT_BYTES, idle=0)
        with using_cuda(dra, GIB, token):
            wait_until(lambda: dra.admin().stats().num_overruns == 1)
    await_usage(dra, busy=0, idle=0)


def test_without_nvml_it_says_so_once_and_reports_nothing(make_dra):
    dra = make_dra(gpus="t4", FAKE_CUDA_MODE="no-nvml").start()
    dra.prepared("a", "1Gi")
    wait_until(lambda: "cannot report" in dra.log)
    dra.await_audit()
    assert dra.log.count("NVML does not show") == 1 and not dra.admin().leases()[0].measured


def test_without_reports_one_pods_use_costs_no_other_its_room(make_dra):
    dra = make_dra(gpus="t4", FAKE_CUDA_MODE="no-nvml").start()
    greedy, modest = dra.prepared("greedy", "1Gi"), dra.prepared("modest", "1Gi")
    guest = dra.guest(modest)
    with using_cuda(dra, 3 * GIB, dra.token_path(greedy)):
        guest.allocate(guest.lease(), GIB)


def test_a_guest_is_told_when_another_process_has_taken_its_room(make_dra):
    dra = make_dra(gpus="t4:4GiB").start()
    greedy, modest = dra.prepared("greedy", "1Gi"), dra.prepared("modest", "1Gi")
    guest = dra.guest(modest)
    with using_cuda(dra, 3 * GIB, dra.token_path(greedy)), out_of_memory("through CUDA"):
        guest.allocate(guest.lease(), GIB)
    assert (guest.stats().num_oom, guest.stats().num_quota_refusals) == (1, 0)


def test_what_a_pod_has_freed_goes_back_when_it_takes_as_much_through_cuda(make_dra):
    dra = make_dra(gpus="t4", daemon_flags=["--idle-trim=1h"]).start()
    claim = dra.prepared("a", "1Gi")
    guest = dra.guest(claim)
    guest.free(guest.allocate(guest.lease(), GIB))
    with using_cuda(dra, 800 * MIB, dra.token_path(claim)):
        wait_until(lambda: guest.stats().reserved_bytes == 0, "the freed memory to go back")
