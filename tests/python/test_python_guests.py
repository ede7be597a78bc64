"""Leases with a key or a token, through the library."""

import pytest

import gpupool
from support.clients import connect
from support.paths import GIB, MIB, ROOT
from support.processes import fake_driver
from support.python import check_python
from support.trust import token_of, write_config


def test_a_lease_with_a_key_outlasts_its_handle_its_client_and_its_process(host, device):
    program = """
        lease = gpupool.connect().device().lease(key="k", ttl=600)
        (kept := lease.alloc(5)).write(b"hello")
        os._exit(0)
    """
    check_python(program, host)
    check_python("block = gpupool.connect().device().lease(key='k').alloc(7)", host)
    (info,) = device.leases()
    with connect(host) as other:
        assert other.device().lease(key="k").id == info.id
    with device.lease(key="k") as lease:
        with pytest.raises(gpupool.Error, match='already has the lease "k"'):
            device.lease(key="k")
        (block,) = device.allocations()
        held = lease.hold(block.id)
        assert (lease.id, info.key, held.read()) == (info.id, "k", b"hello")
    assert (len(device.leases()), device.allocations()) == (1, [])
    device.lease(key="k").end()
    assert device.leases() == []


@pytest.mark.transports
def test_an_ordinary_program_works_as_a_guest(launch, folder):
    config = write_config(folder / "ini", {"root": {"role": "admin"}})
    daemon = launch("--config", config, **fake_driver("t4,t4,t4"))
    with connect(daemon, token=token_of("root")) as root:
        terms = {"tenant": "team/1", "key": "k", "token": " pod\r\n", "reserve_bytes": GIB}
        claim = root.device(1).lease(**terms)
        root.device(1).lease(reserve_bytes=root.device(1).stats().reservable_bytes).close()
        with connect(daemon, token="pod") as guest:
            assert guest.servers()[0].is_guest and not root.servers()[0].is_guest
            (device,) = guest.devices()
            assert device.properties().uuid == root.device(1).properties().uuid
            block = device.lease().alloc(MIB)
            block.write(b"x")
            with pytest.raises(gpupool.QuotaExceededError):
                device.lease().alloc(GIB)
            trace = ROOT / "tests/project/stored/0.1/work.trace"
            assert daemon.cli("replay", trace, GPUPOOL_TOKEN="pod").returncode == 0
            assert guest.cache("c").put(["a"], [b"1"]) == [True]

            claim.end()
            with pytest.raises(gpupool.UnauthenticatedError):
                block.read(1)
            root.device(1).lease(**terms)
            assert device.lease().alloc(GIB).read(1) == b"\0"


def test_the_command_works_on_a_device_that_claims_have_filled(launch, folder):
    config = write_config(folder / "ini", {"root": {"role": "admin"}})
    daemon = launch("--config", config, "--backend=host", "--host-memory=256MiB")
    (folder / "file").write_bytes(b"weights")
    with connect(daemon, token=token_of("root")) as root:
        root.device().lease(tenant="t/1", key="k", token="pod", reserve_bytes=256 * MIB)
    for words, expected in (
        (["doctor"], "as a lease's guest"),
        (["put", folder / "file", "--name", "model"], ""),
        (["get", "model", "-"], "weights"),
        (["leases", "--json"], '"key": "k"'),
    ):
        result = daemon.cli(*words, GPUPOOL_TOKEN="pod")
        assert result.returncode == 0 and expected in result.stdout, result.stdout + result.stderr
