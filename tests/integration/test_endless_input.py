"""Files without an end, or without line ends, are refused before they fill memory."""

import subprocess

import pytest

from support.paths import CLI, DAEMON, MIB
from support.processes import environment, run


def refusal_of_stream(command, piece, **settings):
    """Feeds a program's stdin until it hangs up, which it must do within 32 MiB."""
    with subprocess.Popen(
        command,
        env=environment(**settings),
        stdin=subprocess.PIPE,
        stderr=subprocess.PIPE,
        bufsize=0,
    ) as process:
        try:
            with pytest.raises(BrokenPipeError):
                for _ in range(32):
                    process.stdin.write(piece * MIB)
            assert process.wait(timeout=60) in (1, 2)
            return process.stderr.read().decode()
        finally:
            process.kill()


@pytest.mark.parametrize(
    ("piece", "complaint"),
    [
        (b"\0", "line 1: this is not UTF-8 text"),
        *((c, "longer than 4MiB") for c in (b"a", b"#", b" ")),
    ],
)
def test_an_endless_line_of_a_trace(host, piece, complaint):
    command = [CLI, "replay", "/dev/stdin"]
    assert complaint in refusal_of_stream(command, piece, GPUPOOL_SERVERS=host.address)


@pytest.mark.parametrize("end", ["\n", "\r\n", "\r"])
def test_a_trace_larger_than_the_longest_line_opens_with_any_line_ends(host, folder, end):
    lines = ["#" * MIB] * 5 + ["a x 1", "", "f x", "f x"]
    (folder / "trace").write_bytes(end.join(lines).encode())
    assert "line 9: block x is not live" in host.cli("replay", folder / "trace").stderr


@pytest.mark.parametrize("variable", ["GPUPOOL_TOKEN_FILE", "GPUPOOL_TLS_CA"])
def test_an_endless_credential(host, variable):
    settings = {"GPUPOOL_SERVERS": host.address, variable: "/dev/stdin"}
    assert "too large" in refusal_of_stream([CLI, "devices"], b"a", **settings)


def test_an_endless_config():
    result = run(DAEMON, "--config", "/dev/zero", "--check-config")
    assert result.returncode == 2 and "not a regular file" in result.stderr


def test_an_endless_put_ends_with_the_device_and_leaves_nothing(launch):
    daemon = launch("--backend", "host", "--host-memory", "64MiB")
    assert daemon.cli("put", "/dev/zero", "--name", "n").returncode == 1
    assert daemon.api.stats().active_bytes == 0
