"""What the library says of the calls that a reload cuts off."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.clients import connect
from support.paths import MIB
from support.processes import wait_until
from support.trust import as_tenant, sha256, token_of, write_config


@pytest.mark.parametrize(
    ("change", "error"),
    [
        ({"token_sha256": sha256("another")}, gpupool.UnauthenticatedError),
        ({"role": "observer"}, gpupool.PermissionDeniedError),
    ],
    ids=["token withdrawn", "role lowered"],
)
@pytest.mark.transports("ring", "grpc")
def test_a_running_call_is_told_why_it_was_cut_off(launch, folder, change, error):
    config = write_config(folder / "config", {"ann": {}})
    daemon = launch("--backend=host", "--host-memory=1GiB", "--config", config)
    with (
        connect(daemon, token=token_of("ann")) as client,
        ThreadPoolExecutor() as threads,
    ):
        device = client.device()
        lease = device.lease()
        waiting = threads.submit(lease.open_name, "never", "wait", timeout=30)
        watch = device.watch()
        next(watch)
        writing = client.write_async([(lease.alloc(16 * MIB), bytes(16 * MIB))] * 4000)
        api = as_tenant(daemon, "ann")
        wait_until(lambda: api.stats().total_transferred_bytes)

        write_config(config, {"ann": change})
        for finish in (writing.result, waiting.result, lambda: list(watch)):
            with pytest.raises(error):
                finish()
