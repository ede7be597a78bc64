import os

import pytest

from support.python import use_package

use_package()

import gpupool  # noqa: E402


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch):
    for name in [name for name in os.environ if name.startswith("GPUPOOL_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def client(host):
    with gpupool.connect(host.address) as client:
        yield client


@pytest.fixture
def device(client):
    return client.device()


@pytest.fixture
def lease(device):
    return device.lease()
