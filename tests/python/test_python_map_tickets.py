"""A map ticket that dies on its way to the library. The caller hears why, and not of the ticket."""

from concurrent.futures import ThreadPoolExecutor

import pytest

import gpupool
from support.map_socket import memfd
from support.paths import MIB
from support.processes import wait_until
from support.proxy import REPLIES, Proxy


def restart(daemon):
    daemon.kill()
    daemon.start()


def stop(daemon):
    daemon.stop()


@pytest.mark.parametrize(
    ("disturb", "errors"),
    [
        (restart, (gpupool.LeaseLostError, gpupool.UnavailableError)),
        (stop, gpupool.UnavailableError),
    ],
    ids=["restart", "stop"],
)
def test_a_ticket_that_outlives_its_daemon_gives_the_true_cause(launch, disturb, errors):
    daemon = launch("--backend=host", "--host-memory=64MiB")
    with Proxy(daemon) as link, gpupool.connect(link.address, timeout=60) as client:
        lease = client.device().lease(ttl=600)
        link.stall(REPLIES)
        with memfd(MIB) as descriptor, ThreadPoolExecutor() as pool:
            wrapping = pool.submit(lease.wrap, descriptor, MIB)
            wait_until(lambda: link.held_bytes(REPLIES), "the ticket")
            disturb(daemon)
            link.heal()
            with pytest.raises(errors):
                wrapping.result()
