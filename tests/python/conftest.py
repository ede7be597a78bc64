import os

import pytest

from support.python import use_package

use_package()

from support.clients import connect  # noqa: E402


@pytest.fixture(autouse=True)
def no_settings_of_the_user(monkeypatch, transport):
    for name in list(os.environ):
        if name.startswith("GPUPOOL_") and not name.endswith("_TRANSPORT"):
            monkeypatch.delenv(name)


@pytest.fixture
def client(host):
    with connect(host) as client:
        yield client


@pytest.fixture
def device(client):
    return client.device()


@pytest.fixture
def lease(device):
    return device.lease()
