"""Calls through a real nginx."""

import contextlib
import random
import textwrap

import pytest

from support.nginx import nginx
from support.paths import CLI, MIB, ROOT
from support.processes import run


@pytest.fixture
def through_nginx(folder):
    """Starts nginx with a location, and gives a way to run the CLI through it."""
    with contextlib.ExitStack() as stack:

        def start(location):
            address = stack.enter_context(nginx(folder, location))
            return lambda *words: run(CLI, *words, "--server", address)

        yield start


@pytest.fixture
def file(folder):
    (folder / "file").write_bytes(random.Random(0).randbytes(2 * MIB))
    return folder / "file"


def test_a_write_over_the_default_limit_names_the_proxy_and_its_setting(through_nginx, host, file):
    cli = through_nginx(f"location / {{ grpc_pass {host.address}; }}")
    result = cli("put", file, "--name", "n")
    assert result.returncode == 1
    assert "a proxy refused the call with HTTP status 413" in result.stderr
    assert "client_max_body_size 0" in result.stderr
    assert host.api.leases() == []


def test_the_manuals_settings_carry_a_copy_both_ways(through_nginx, host, file, folder):
    manual = (ROOT / "docs/deploy.md").read_text()
    location = textwrap.dedent(manual.split("```nginx\n")[1].split("```")[0])
    cli = through_nginx(location.replace("unix:/run/gpupool/gpupool.sock", host.address))
    assert cli("put", file, "--name", "n").returncode == 0
    assert cli("get", "n", folder / "copy").returncode == 0
    assert (folder / "copy").read_bytes() == file.read_bytes()


@pytest.mark.parametrize("status", [400, 401, 403, 404, 418, 429, 500, 503, 504])
def test_any_http_status_is_shown(through_nginx, status):
    result = through_nginx(f"return {status};")("devices")
    assert f"a proxy refused the call with HTTP status {status}: " in result.stderr
    assert result.returncode == 3


def test_a_proxy_without_its_daemon_is_unreachable(through_nginx, folder):
    result = through_nginx(f"location / {{ grpc_pass unix:{folder}/none; }}")("devices")
    assert result.returncode == 3 and "HTTP status 502" in result.stderr
