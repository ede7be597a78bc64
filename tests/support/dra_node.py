"""Fixtures for a node with a daemon, the driver and a fake API server."""

import contextlib
import tempfile
from pathlib import Path

import pytest

from support.dra import Driver, tenant_flags, uid_of
from support.fake_api_server import FakeApiServer
from support.processes import fake_driver

QUICK = "--interval=20ms"
HOST = ("--backend=host", "--host-memory=1GiB")


class Node(Driver):
    def __init__(self, folder, daemon, cluster, *flags, **settings):
        super().__init__(folder, daemon, cluster.flags, QUICK, *flags, **settings)
        self.cluster = cluster
        self.uuids = [each.properties.uuid for each in self.admin().ListDevices().devices]
        self.uuid = self.uuids[0]

    def claim(self, name, size, **options):
        """One that the scheduler has put on the first device."""
        return self.cluster.add_claim(name, self.cluster.result(self.uuid, size), **options)

    def prepared(self, name, size, **options):
        claim = self.claim(name, size, **options)
        self.prepare(claim)
        return claim

    def reserved(self, claim):
        return self.reservations().get((uid_of(claim), self.uuid))

    def capacity(self):
        return self.cluster.capacities().get(self.uuid)

    def is_empty(self):
        return not self.files() and not self.reservations()


@pytest.fixture
def cluster(folder):
    with FakeApiServer(folder) as server:
        yield server


@pytest.fixture
def make_dra(launch, folder, cluster):
    """Its daemon has the host device, or else these fake GPUs. The driver is not started."""
    with contextlib.ExitStack() as stack:

        def make(*flags, gpus=None, daemon_flags=(), place=None, **settings):
            own = Path(tempfile.mkdtemp(dir=folder))
            if gpus:
                settings = fake_driver(gpus, FAKE_CUDA_STATE=folder / "gpus", **settings)
            backend = ["--backend=cuda"] if gpus else HOST
            daemon = launch(*backend, *tenant_flags(own), *daemon_flags, **settings)
            node = Node(place or own, daemon, cluster, *flags, **settings)
            stack.callback(node.stop)
            return node

        yield make


@pytest.fixture
def dra(make_dra):
    return make_dra().start()


def publish(api, name, size, metadata=b""):
    """Seals a name, and gives the lease that holds it."""
    lease = api.lease()
    api.OpenName(lease_id=lease, name=name, mode="OPEN_MODE_CREATE")
    block = api.allocate(lease, size)
    api.SealName(lease_id=lease, name=name, allocation_ids=[block.id], metadata=metadata)
    return lease
