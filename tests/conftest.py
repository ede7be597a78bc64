"""Daemons for the tests. GPUPOOL_TEST_BACKENDS picks among host, fake and gpu (real hardware), and
GPUPOOL_TEST_FAKE_MODE adds modes to every use of the fake driver. GPUPOOL_TEST_TRANSPORT is the
way by which the library reaches them, in each test that has no mark `transports`."""

import contextlib
import os
import re
import signal
import tempfile
from pathlib import Path

import pytest

pytest.register_assert_rewrite("support")

from support.direct import Connection  # noqa: E402
from support.journal import Journal  # noqa: E402
from support.paths import GIB  # noqa: E402
from support.processes import Daemon, fake_driver  # noqa: E402
from support.trust import Authority, tls_flags  # noqa: E402
from support.vault import Vault  # noqa: E402

BACKENDS = os.environ.get("GPUPOOL_TEST_BACKENDS", "host,fake").split(",")
TRANSPORTS = ("ring", "socket", "tls", "grpc")
TRANSPORT = os.environ.get("GPUPOOL_TEST_TRANSPORT") or "ring"

# A background job or nohup ignores these, and the programs under test would inherit that.
for number in (signal.SIGINT, signal.SIGQUIT, signal.SIGHUP):
    if signal.getsignal(number) == signal.SIG_IGN:
        signal.signal(number, lambda *_: None)


def pytest_addoption(parser):
    parser.addoption(
        "--backend-tests-only",
        action="store_true",
        help="leave out the tests that are the same whatever GPUPOOL_TEST_BACKENDS says",
    )
    parser.addoption(
        "--journal", type=Path, help="record each test there, and leave out those that it has"
    )


def pytest_configure(config):
    if TRANSPORT not in TRANSPORTS:
        raise pytest.UsageError(f"GPUPOOL_TEST_TRANSPORT must be one of {', '.join(TRANSPORTS)}")
    if path := config.getoption("--journal"):
        config.pluginmanager.register(Journal(path))


def pytest_generate_tests(metafunc):
    if mark := metafunc.definition.get_closest_marker("transports"):
        assert set(mark.args) <= set(TRANSPORTS)
        metafunc.parametrize("transport", mark.args or TRANSPORTS, indirect=True)


def pytest_collection_modifyitems(config, items):
    if config.getoption("--backend-tests-only"):
        items[:] = [item for item in items if "backend" in item.fixturenames]


@pytest.fixture
def folder():
    """Short enough for a socket's path, which pytest's own folders are not."""
    with tempfile.TemporaryDirectory(prefix="gp-", dir="/tmp") as name:
        yield Path(name)


@pytest.fixture(autouse=True)
def transport(request, monkeypatch):
    """The first variable is for the library in this process, and the second for `environment`."""
    chosen = getattr(request, "param", TRANSPORT)
    monkeypatch.setenv("GPUPOOL_TRANSPORT", "grpc" if chosen == "grpc" else "auto")
    monkeypatch.setenv("GPUPOOL_TEST_TRANSPORT", chosen)
    return chosen


@pytest.fixture(scope="session")
def certified(tmp_path_factory):
    """An authority, and the certificate that it gave to the daemons on loopback."""
    authority = Authority(tmp_path_factory.mktemp("tls") / "ca")
    return authority, authority.server()


@pytest.fixture
def launch(request, folder, transport):
    """Starts daemons with the given flags and environment, and checks that each ends cleanly.
    Each gets the listener that the transport needs, unless the test has given it one."""
    with contextlib.ExitStack() as stack:

        def start(*flags, prefix=(), **settings):
            daemon = Daemon(Path(tempfile.mkdtemp(dir=folder)), flags, settings)
            daemon.command[:0] = prefix
            has_listener = any(str(flag).startswith("--listen") for flag in flags)
            if transport == "socket" and not has_listener:
                daemon.serve_library_by("--listen", "127.0.0.1:0")
            if transport == "tls" and not has_listener:
                authority, pair = request.getfixturevalue("certified")
                daemon.serve_library_by(*tls_flags(pair), ca=authority.cert)
            stack.callback(daemon.stop)
            return daemon.start()

        yield start


@pytest.fixture
def host(launch):
    return launch("--backend", "host", "--host-memory", "1GiB")


@pytest.fixture
def fake(launch):
    """Starts daemons on the fake driver."""
    return lambda devices, *flags, **settings: launch(*flags, **fake_driver(devices, **settings))


@pytest.fixture(params=BACKENDS)
def backend(request):
    return request.param


@pytest.fixture
def cuda_settings(backend, folder):
    """The environment in which a process sees one GPU, which it shares with the test's others. With
    GPUPOOL_TEST_FAKE_STATE, all tests share one fake GPU as they would a real one."""
    if backend == "gpu":
        return {"CUDA_VISIBLE_DEVICES": os.environ.get("CUDA_VISIBLE_DEVICES", "0").split(",")[0]}
    # TSan leaves too few addresses for a larger one.
    model = "t4" if "TSAN_OPTIONS" in os.environ else "h100"
    return fake_driver(
        model, FAKE_CUDA_STATE=os.environ.get("GPUPOOL_TEST_FAKE_STATE", folder / "gpu")
    )


@pytest.fixture
def start(backend, launch, cuda_settings):
    """Starts a daemon with one device that has `size` bytes to give, or with None plenty."""

    def start(size, *flags):
        if backend == "host":
            return launch("--backend", "host", "--host-memory", size or 64 * GIB, *flags)
        cap = ["--device-memory", size] if size else []
        daemon = launch("--backend", "cuda", *cap, *flags, **cuda_settings)
        available, budget = re.search(r"(\S+) of (\S+) available|$", daemon.log).groups()
        if backend == "gpu" and size and available != budget:
            pytest.skip("the GPU is too small")
        return daemon

    return start


@pytest.fixture
def daemon(start):
    return start(GIB)


@pytest.fixture
def vault(launch, folder):
    """It stops before the daemons do, so they end as they would without one, and are checked."""
    started = Vault(folder / "vault").start()
    yield started
    started.stop()


@pytest.fixture
def kept(start, vault):
    """A daemon like `daemon`, whose state a vault keeps."""
    return start(GIB, *vault.flags, "--metrics", "127.0.0.1:0")


@pytest.fixture
def api(daemon):
    return daemon.api


@pytest.fixture
def direct(launch):
    """Opens connections of the direct protocol, and closes them before their daemons stop."""
    with contextlib.ExitStack() as stack:
        yield lambda *arguments, **options: stack.enter_context(Connection(*arguments, **options))
