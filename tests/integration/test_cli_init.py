"""gpupool init and token."""

import configparser
import contextlib
import hashlib
import json
import os
import ssl

import pytest

from support.paths import CLI
from support.processes import check, run

PRIVATE = {"ca.key", "tls.key", "admin.token"}
FILES = PRIVATE | {"ca.crt", "tls.crt", "gpupoold.ini"}


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def handshake(made, host, trusted=None):
    """In memory, and as strictly as Python 3.13 verifies by default. Gives the certificate."""
    server = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
    server.load_cert_chain(made / "tls.crt", made / "tls.key")
    client = ssl.create_default_context(cafile=(trusted or made) / "ca.crt")
    client.verify_flags |= ssl.VERIFY_X509_STRICT
    up, down = ssl.MemoryBIO(), ssl.MemoryBIO()
    ends = [client.wrap_bio(down, up, server_hostname=host), server.wrap_bio(up, down, True)]
    for end in ends * 3:
        with contextlib.suppress(ssl.SSLWantReadError):
            end.do_handshake()
    return ends[0].getpeercert()


def test_the_certificate_names_each_host_and_no_other(folder):
    made = folder / "new/etc"
    long = f"{'a' * 63}.{'b' * 63}.test"
    hosts = ["--host", "GPU-1.test.", "10.0.0.7", f"--host=[::1], {long}", "--host", "*.pool.test"]
    check(CLI, "init", made, *hosts)
    for host in ("gpu-1.test", "10.0.0.7", "::1", long, "x.pool.test"):
        assert len(handshake(made, host)["subjectAltName"]) == 5
    with pytest.raises(ssl.SSLCertVerificationError, match="mismatch"):
        handshake(made, "localhost")
    check(CLI, "init", "--host", "a.test", "gpu-1.test", folder / "other")
    assert len(handshake(folder / "other", "gpu-1.test")["subjectAltName"]) == 2
    with pytest.raises(ssl.SSLCertVerificationError, match="issuer"):
        handshake(made, "gpu-1.test", trusted=folder / "other")


def test_secrets_are_private_and_never_printed(folder):
    output = check("sh", "-c", f"umask 0; {CLI} init {folder} --host ::1")
    assert {path.name: path.stat().st_mode & 0o777 for path in folder.iterdir()} == {
        name: 0o600 if name in PRIVATE else 0o644 for name in FILES
    }
    token = (folder / "admin.token").read_bytes()
    config = configparser.ConfigParser(strict=False)
    config.read(folder / "gpupoold.ini")
    assert config["tenant admin"]["token_sha256"] == hashlib.sha256(token).hexdigest()
    assert token.decode() not in output and "GPUPOOL_SERVERS=[::1]:7411" in output


@pytest.mark.parametrize("name", ["ca.crt", "admin.token", "gpupoold.ini"])
def test_init_overwrites_nothing(folder, name):
    (folder / name).write_text("mine")
    result = run(CLI, "init", folder, "--host", "a.test")
    assert result.returncode == 1 and f"{name} exists already" in result.stderr
    assert contents(folder) == {name: b"mine"}

    (folder / name).unlink()
    (folder / name).symlink_to(folder / "elsewhere")
    assert run(CLI, "init", folder, "--host", "a.test").returncode == 1
    assert os.listdir(folder) == [name]


def test_a_failed_write_leaves_nothing(folder):
    result = run("sh", "-c", f"ulimit -f 0; {CLI} init {folder}/a/b --host a.test")
    assert result.returncode == 1 and "File too large" in result.stderr
    assert contents(folder) == {}


@pytest.mark.parametrize(
    ("words", "complaint"),
    [
        (["init", "d"], "init needs --host"),
        (["init", "--host", "a.test"], "init needs a DIR"),
        (["init", "d", "--host", " , "], "it is empty"),
        (["init", "d", "--host", "a.test:7411"], "leave out any scheme or port"),
        (["init", "d", "--host", "0.0.0.0"], "no client connects"),
        (["init", "d", "--host", "10.0.0.256"], "is not a DNS name"),
        (["init", "d", "--host", "a..test"], "is not a DNS name"),
        (["init", "d", "--host", "é.test"], "is not a DNS name"),
        (["token", "a]\n[server"], "is not a tenant's name"),
        (["token", "../a"], "is not a tenant's name"),
        (["token", "a", "--role", "root"], "is not observer, user or admin"),
        (["token", "a", "--quota", "lots"], "is not a size"),
    ],
)
def test_wrong_usage_writes_nothing(folder, monkeypatch, words, complaint):
    monkeypatch.chdir(folder)
    result = run(CLI, *words)
    assert result.returncode == 2 and complaint in result.stderr
    assert contents(folder) == {}


def test_token_writes_the_secret_and_prints_its_section(folder, monkeypatch):
    monkeypatch.chdir(folder)
    config = configparser.ConfigParser()
    config.read_string(check(CLI, "token", "vision", "--role", "Admin", "--quota", "1.5 GiB"))
    config.read_string(check(CLI, "token", "odd", "--quota", "2gb", "--output", "o"))
    token = (folder / "vision.token").read_bytes()
    assert config["tenant vision"]["token_sha256"] == hashlib.sha256(token).hexdigest()
    assert [(config[s]["role"], config[s]["quota"]) for s in config.sections()] == [
        ("admin", "1.5GiB"),
        ("user", "2000000000"),
    ]
    assert (folder / "o").stat().st_mode & 0o777 == 0o600 and (folder / "o").read_bytes() != token

    again = run(CLI, "token", "vision")
    assert (again.returncode, again.stdout) == (1, "")
    assert (folder / "vision.token").read_bytes() == token
    (item,) = json.loads(check(CLI, "token", "plain", "--json"))["tenants"]
    assert (item["token_file"], item["quota_bytes"]) == ("plain.token", None)
