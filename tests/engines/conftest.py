import os
import sys
from pathlib import Path

import pytest

from support.python import use_package

use_package()

import gpupool  # noqa: E402

# For the engines' code in this process and in others, before any of it is imported.
os.environ.update(
    PATH=f"{Path(sys.executable).parent}:{os.environ['PATH']}",
    DO_NOT_TRACK="1",
    HF_HUB_DISABLE_TELEMETRY="1",
    LMCACHE_TRACK_USAGE="false",
    VLLM_NO_USAGE_STATS="1",
    VLLM_HOST_IP="127.0.0.1",
    GLOO_SOCKET_IFNAME="lo",
    VLLM_CPU_OMP_THREADS_BIND="nobind",
    OMP_NUM_THREADS="1",
)


@pytest.fixture
def servers(launch):
    """The addresses of two daemons, joined as a setting has them."""
    flags = "--backend", "host", "--host-memory", "512MiB", "--listen", "127.0.0.1:0"
    return ",".join(launch(*flags).tcp_address for _ in range(2))


@pytest.fixture
def devices(servers):
    with gpupool.connect(servers) as client:
        yield client.devices()
