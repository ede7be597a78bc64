"""The daemon's config file."""

import re

import pytest

from support.paths import DAEMON, GIB, MIB
from support.processes import check, run
from support.trust import sha256, write_config

TOKEN = f"token_sha256 = {sha256('a')}"


def checked(folder, text, *flags):
    (folder / "ini").write_bytes(text if isinstance(text, bytes) else text.encode())
    return run(DAEMON, "--config", folder / "ini", "--check-config", *flags)


@pytest.mark.parametrize(
    ("text", "line", "words"),
    [
        ("[server]\n\n# note\nheadrom = 1GiB", 4, 'unknown key "headrom"'),
        ("[server]\r\n\r\nx = 1\r\n", 3, 'unknown key "x"'),
        ("[server]\nheadroom = lots", 2, 'headroom: "lots" is not a size'),
        ("[server]\nbackend = rocm", 2, "auto, cuda or host"),
        ("[server]\nheadroom = 1GiB\nHeadroom = 2GiB", 3, "given twice"),
        ("[server]\nconfig = other", 2, "only for the command line"),
        ("[server]\ninsecure = maybe", 2, "not yes or no"),
        ("[server]\ninsecure\nx = 1", 2, "expected KEY = VALUE"),
        ("[server]\nlisten = unix:/a, 127.0.0.1:1", 2, "repeat the key"),
        ("[server]\ntls_cert =", 2, "the path is empty"),
        ("[server]\ninsecure\n[bad]", 2, "expected KEY = VALUE or [SECTION]"),
        pytest.param(f"[server]\ntls_cert = {'x' * 5000}", 2, "path is too long", id="long path"),
        pytest.param(f"[server]\nheadroom = 1{' ' * 300}GiB\nx = 1", 3, '"x"', id="after long"),
        ("headroom = 1GiB", 1, "must follow [server]"),
        ("[server]\n[tenants a]", 2, "unknown section [tenants a]"),
        ("[server\n", 1, "must end with ]"),
        ("[tenant]", 1, "is not a tenant's name"),
        ("[tenant a/b]", 1, "is not a tenant's name"),
        ("[tenant a b]", 1, "is not a tenant's name"),
        (f"[tenant {'n' * 129}]", 1, "1 to 128"),
        (f"[tenant a]\n{TOKEN}\n[tenant b]", 3, "tenant b needs a token_sha256 or"),
        (f"[tenant a]\n{TOKEN}\n[tenant A]", 3, "already on line 1"),
        (f"[tenant a]\n{TOKEN}\n[tenant b]\n{TOKEN.upper()}", 4, "tenant a already has this one"),
        ("[tenant a]\ncertificate_name = x\n[tenant b]\ncertificate_name = x", 4, "on line 2"),
        ("[tenant a]\ncertificate_name = x", 2, "needs tls_client_ca"),
        (f"[tenant a]\n{TOKEN[:-2]}", 2, "64 hex digits"),
        (f"[tenant a]\n{TOKEN}00", 2, "64 hex digits"),
        (f"[tenant a]\ntoken_sha256 = {sha256('')}", 2, "an empty token"),
        ("[tenant a]\nrole = nobody", 2, "not observer, user or admin"),
        ("[tenant a]\nrole = user\nrole = admin", 3, "given twice"),
        ("[tenant a]\nquota =", 2, "is not a size"),
        ("[tenant a]\nquota = -1", 2, "is not a size"),
        ("[tenant a]\nheadroom = 1GiB", 2, 'unknown key "headroom"'),
        pytest.param("".join(f"[tenant t{n}]\n" for n in range(257)), 257, "256", id="too many"),
    ],
)
def test_an_error_names_the_file_the_line_and_the_cause(folder, text, line, words):
    result = checked(folder, text, "--backend", "host")
    assert (result.returncode, result.stdout) == (2, "")
    assert result.stderr.startswith(f"gpupoold: {folder}/ini:{line}: ") and words in result.stderr


@pytest.mark.parametrize("line", ["token_sha256 = {}", "token = {}", "{}", "{}="])
def test_a_token_in_the_wrong_place_is_not_shown(folder, line):
    result = checked(folder, "[tenant a]\n" + line.format("hunter2" * 6))
    assert result.returncode == 2 and "hunter2" not in result.stderr


def test_what_is_no_text_file_is_refused(folder):
    assert "UTF-16" in checked(folder, "[server]".encode("utf-16")).stderr
    assert "not a regular file" in run(DAEMON, "--config", folder).stderr
    missing = run(DAEMON, "--config", folder / "none")
    assert missing.returncode == 2 and "none: No such file" in missing.stderr


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_a_file_as_people_type_it(folder, newline):
    long_name = "n" * 64
    lines = [
        "\ufeff[ Server ]  ; ours",
        f"# {'a long comment ' * 40}",
        '  Listen = "unix:/a #1, b"  # quoted',
        "\tlisten: unix:run/sock",
        "",
        f"  [TENANT  {long_name}]",
        f"    TOKEN-SHA256={sha256('a').upper()}",
        "    role = Observer ; only looks",
        "    quota = 0",
        "    map = OFF",
        "[tenant b]",
        f"token_sha256 = '{sha256('b')}'",
        f"token_sha256 = {sha256('c')}",
        "[tenant c]",
        f"token_sha256 = {sha256('d')}",
        "quota = 1.5 gib",
    ]
    assert checked(folder, newline.join(lines)).stdout.splitlines() == [
        "listen: unix:/a #1, b",
        f"listen: unix:{folder}/run/sock",
        f"tenant {long_name}: role observer, quota 0B, map no, tokens 1, certificate names 0",
        "tenant b: role user, quota none, map yes, tokens 2, certificate names 0",
        "tenant c: role user, quota 1.5GiB, map yes, tokens 1, certificate names 0",
        "the config is valid",
    ]


@pytest.mark.parametrize("mark", "#;")
def test_quotes_keep_what_would_start_a_comment(folder, mark):
    result = checked(folder, f'[server]\nlisten = "unix:/a {mark}1" {mark} a comment')
    assert result.stdout.splitlines()[0] == f"listen: unix:/a {mark}1"


def test_a_line_may_be_as_long_as_the_file(folder):
    text = f"[tenant a]\n{TOKEN}\nquota = 2{' ' * (4 * MIB - 200)}GiB\nmap = no"
    assert "tenant a: role user, quota 2GiB, map no," in checked(folder, text).stdout


def test_a_long_value_is_read_to_its_end(folder):
    name = f"spiffe://example.com/{'x' * 1000}"
    text = f'[tenant a]\ncertificate_name = {name}1\ncertificate_name = "{name}%d"'
    assert "already has this one" in checked(folder, text % 1).stderr
    assert "needs tls_client_ca" in checked(folder, text % 2).stderr


def test_every_flag_is_a_key(folder):
    flags = set(re.findall(r"^  --(\S+)", check(DAEMON, "--help"), re.M))
    assert len(flags) > 10
    for flag in flags - {"config", "check-config", "discard-state", "generate", "help", "version"}:
        for key in (flag, flag.replace("-", "_")):
            assert f"ini:2: {key}: " in checked(folder, f"[server]\n{key} =").stderr


def test_keys_take_effect_and_flags_win(launch, folder):
    keys = {"backend": "host", "host-memory": "2GiB", "listen": "unix:unused"}
    config = write_config(folder / "ini", {}, **keys)
    daemon = launch("--config", config)
    assert daemon.api.stats().device_total_bytes == 2 * GIB
    assert not (folder / "unused").exists()
    daemon = launch("--host-memory", "1GiB", "--config", config)
    assert daemon.api.stats().device_total_bytes == GIB


def test_the_check_disturbs_no_running_daemon(host):
    assert "valid" in check(*host.command, "--check-config")
    assert host.api.lease()
