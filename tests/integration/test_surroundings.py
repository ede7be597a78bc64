"""The limits of `ulimit -a`, and the files that the daemon relies on while it runs."""

import contextlib
import os
import shutil
import signal
import subprocess
import urllib.error

import pytest

from support.map_socket import count_as_mapped
from support.paths import CLI, DAEMON, GIB, KIB, MIB
from support.processes import environment, run, tool, wait_until
from support.soak import IS_SANITIZED
from support.trust import Authority, TrustedApi, tls_flags, token_of, write_config
from support.wire import Api, refused

HOST = ("--backend=host", "--host-memory=1GiB")
NOBODY = 65534


def works(daemon, api):
    block = api.allocate(api.lease(), MIB, mappable=True)
    api.write(block, b"fine" * KIB)
    count_as_mapped(daemon, api, block).close()
    return api.read(block, 0, 4) == b"fine"


def is_held(api, lease):
    return not api.RenewLeases(lease_ids=[lease]).lost_lease_ids


@pytest.mark.parametrize(
    ("limit", "words"),
    [
        (f"--as={64 * GIB}", "ulimit -v is 67108864"),
        (f"--data={GIB}", "ulimit -d is 1048576"),
        ("--cpu=3600", "ulimit -t is 3600"),
        (f"--stack={512 * KIB}", "ulimit -s is 512"),
        ("--nofile=64", "ulimit -n is 64"),
        ("--sigpending=0", "ulimit -i is 0"),
    ],
)
def test_a_limit_that_would_kill_the_daemon_later_stops_it_at_the_start(folder, limit, words):
    if IS_SANITIZED and limit.startswith(("--as", "--data")):
        pytest.skip("a sanitizer cannot start under it")
    result = run(tool("prlimit"), limit, DAEMON, *HOST, "--listen", folder / "sock", timeout=20)
    assert result.returncode == 1 and words in result.stderr, result.stderr
    assert not list(folder.iterdir())


def test_however_few_threads_it_may_have_it_serves_or_exits_naming_the_limit(folder):
    """The limit spares root, and counts all of a user's threads, so each run is a new user."""
    if os.geteuid() != 0 or IS_SANITIZED:
        pytest.skip("it takes root to become another user, and a sanitizer needs threads too")
    folder.chmod(0o777)
    program = shutil.copy(DAEMON, folder)
    for count in range(1, 100):
        user = 3_000_000 + os.getpid() * 100 + count
        become = (tool("setpriv"), f"--reuid={user}", f"--regid={user}", "--clear-groups")
        address = f"unix:{folder}/{count}"
        flags = (*HOST, "--listen", address, "--metrics=127.0.0.1:0")
        command = [*become, "prlimit", f"--nproc={count}", program, *flags]
        with (folder / "log").open("w") as log:
            daemon = subprocess.Popen(command, env=environment(), stderr=log)
        try:
            said = (folder / "log").read_text
            wait_until(lambda: daemon.poll() is not None or "is ready" in said(), timeout=20)  # noqa: B023
            if daemon.poll() is None:
                api = Api(address)
                api.write(api.allocate(api.lease(), 8 * MIB), bytes(8 * MIB))
                daemon.terminate()
                assert daemon.wait(20) == 0 and count > 8
                return
            assert daemon.returncode == 1 and f"ulimit -u is {count}" in said(), said()
        finally:
            daemon.kill()
            daemon.wait()
    pytest.fail("it never started")


def test_soft_limits_are_raised_and_the_other_hard_ones_do_no_harm(launch):
    soft = [f"--{name}:" for name in ("cpu=1", "nofile=64", f"stack={256 * KIB}")]
    if not IS_SANITIZED:
        soft += [f"--as={256 * MIB}:", f"--data={32 * MIB}:", "--fsize=0:"]
    names = ("core", "nice", "memlock", "rss", "msgqueue", "rtprio", "locks")
    hard = [f"--{name}=0" for name in (*names, "rttime")]
    daemon = launch(*HOST, prefix=(tool("prlimit"), *soft, *hard))
    assert works(daemon, daemon.api)


def test_the_limit_on_files_refuses_a_larger_mappable_block_alone(launch):
    daemon = launch(*HOST, prefix=(tool("prlimit"), f"--fsize={4 * MIB}"))
    with refused("RESOURCE_EXHAUSTED", "ulimit -f", "LIMIT_EXCEEDED"):
        daemon.api.allocate(daemon.api.lease(), 8 * MIB, mappable=True)
    assert works(daemon, daemon.api)


@pytest.mark.parametrize(
    "redirection", ["2>/dev/full", "2>&-", "<&- >&- 2>&-", '2>"$0/log"', "2>&1"]
)
def test_a_log_that_cannot_be_written_stops_nothing(folder, redirection):
    """The file passes ulimit -f, and stdout is a pipe that its reader has closed."""
    address = f"unix:{folder}/sock"
    script = f'ulimit -f 1; exec "$@" {redirection}'
    command = ["sh", "-c", script, folder, DAEMON, *HOST, "--listen", address]
    with subprocess.Popen(command, env=environment(), stdout=subprocess.PIPE) as daemon:
        try:
            daemon.stdout.close()
            wait_until(lambda: not run(CLI, "health", "--server", address).returncode, timeout=20)
            api = Api(address)
            leases = [api.lease() for _ in range(50)]
            daemon.send_signal(signal.SIGHUP)
            assert all(is_held(Api(address), lease) for lease in leases[::10])
            daemon.terminate()
            assert daemon.wait(20) == 0
        finally:
            daemon.kill()


@pytest.fixture
def nested(launch, folder):
    """A daemon whose sockets have a folder of their own."""
    daemon = launch(*HOST, "--listen", folder / "run/sock", "--metrics=127.0.0.1:0")
    daemon.address = f"unix:{folder}/run/sock"
    return daemon


def is_reachable(daemon):
    path = daemon.address.removeprefix("unix:")
    return all(os.path.exists(path + suffix) for suffix in ("", ".map", ".lock"))


def is_ready(daemon):
    with contextlib.suppress(urllib.error.HTTPError):
        return daemon.http("/readyz")


@pytest.mark.parametrize("lost", ["sock", "sock.lock", "sock.map", "."])
def test_a_deleted_socket_is_made_again(nested, folder, lost):
    lease, path = nested.api.lease(), folder / "run" / lost
    path.rename(folder / "gone")
    wait_until(lambda: is_reachable(nested) and "made again" in nested.log, timeout=10)
    api = Api(nested.address)
    assert is_held(api, lease) and works(nested, api)
    assert "already in use" in run(DAEMON, *HOST, "--listen", nested.address).stderr


@pytest.mark.parametrize("name", ["sock", "sock.map"])
def test_the_daemon_is_not_ready_while_a_file_has_its_sockets_place(nested, folder, name):
    lease, path = nested.api.lease(), folder / "run" / name
    (folder / "file").write_text("precious")
    (folder / "file").replace(path)
    wait_until(lambda: not is_ready(nested), "the probe to fail", timeout=10)
    assert nested.http("/healthz") and f"{path} exists and is not a socket" in nested.log
    assert path.read_text() == "precious"
    path.unlink()
    wait_until(lambda: is_ready(nested))
    api = Api(nested.address)
    assert is_held(api, lease) and works(nested, api)


def test_no_socket_is_made_in_a_folder_that_has_become_another_users(nested, folder):
    if os.geteuid() != 0:
        pytest.skip("it takes root to give a folder away")
    os.chown(folder / "run", NOBODY, NOBODY)
    for name in ("sock", "sock.map"):
        (folder / "run" / name).unlink()
    wait_until(lambda: not is_ready(nested), "the probe to fail", timeout=10)
    assert "has become another user's" in nested.log
    assert os.listdir(folder / "run") == ["sock.lock"]


@pytest.mark.parametrize("replacement", [None, os.mkfifo, os.mkdir])
def test_the_config_and_the_certificate_may_vanish(launch, folder, replacement):
    ca = Authority(folder / "ca")
    pair, config = ca.server(), write_config(folder / "config", {"ann": {}})
    daemon = launch(*HOST, *tls_flags(pair), "--config", config)
    for path in (pair.key, pair.cert, config):
        path.unlink()
        if replacement:
            replacement(path)
        wait_until(lambda path=path: f"cannot read {path}" in daemon.log)
        assert TrustedApi(daemon.tcp_address, token_of("ann"), ca.cert).lease()


def test_the_log_warns_of_a_listener_that_any_local_user_can_use(launch, folder):
    tcp, words = (*HOST, "--listen", "127.0.0.1:0"), "any user of this machine can read"
    assert words in launch(*tcp).log
    assert words not in launch(*tcp, "--config", write_config(folder / "config", {"ann": {}})).log
    assert "warning" not in launch(*HOST).log


def test_the_log_warns_of_a_host_device_larger_than_ram(launch):
    ram = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    assert "warning: --host-memory is" in launch("--backend=host", f"--host-memory={ram + GIB}").log
    assert "warning" not in launch("--backend=host").log


def test_a_client_tries_again_if_grpc_blames_a_file_for_a_tcp_connection(launch):
    daemon = launch(*HOST, "--listen=127.0.0.1:0")
    strace = (tool("strace"), "-f", "--trace=connect", "--inject=connect:error=ENOENT:when=1")
    devices = (CLI, "devices", "--server", daemon.tcp_address)
    # LeakSanitizer does not work under strace.
    result = run(*strace, *devices, GPUPOOL_TRANSPORT="grpc", ASAN_OPTIONS="detect_leaks=0")
    # The fault strikes once in each thread, so it can meet all three attempts.
    assert "INJECTED" in result.stderr
    assert result.returncode == 0 or result.stderr.count("INJECTED") == 3, result.stderr
