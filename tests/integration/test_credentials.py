"""The library's tokens and TLS."""

import contextlib
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import grpc
import pytest

from support.fleet import Puppet, outlive_ttl
from support.paths import CLI, DAEMON
from support.processes import check, run
from support.trust import (
    DAY,
    Authority,
    as_tenant,
    reload,
    replace,
    sha256,
    tls_flags,
    token_of,
    write_config,
)

HOST = ("--backend", "host", "--host-memory", "64MiB")
USER = {"role": "user"}


@pytest.fixture
def ca(folder):
    return Authority(folder / "ca")


@pytest.fixture
def puppet():
    with Puppet(GPUPOOL_TTL="1s") as puppet:
        yield puppet


def tls_failure(puppet, daemon, words, **options):
    puppet.do("connect", servers=daemon.tcp_address, **options)
    puppet.fails("TLS_FAILED", words, "lease")
    assert puppet.statuses("health") == {daemon.tcp_address: "TLS_FAILED"}


@contextlib.contextmanager
def stock_server(pair, client_ca=None):
    """For what gpupoold would not do: start out of date, or hang up on a client without a name."""
    server = grpc.server(ThreadPoolExecutor(1))
    credentials = grpc.ssl_server_credentials(
        [(pair.key.read_bytes(), pair.cert.read_bytes())],
        client_ca and client_ca.read_bytes(),
        require_client_auth=bool(client_ca),
    )
    port = server.add_secure_port("127.0.0.1:0", credentials)
    server.start()
    try:
        yield SimpleNamespace(tcp_address=f"127.0.0.1:{port}")
    finally:
        server.stop(None).wait()


def own(pair):
    return {"tls_cert": pair.cert, "tls_key": pair.key}


def test_the_environment_gives_tls_and_a_token(launch, folder, ca):
    config = write_config(folder / "config", {"red": USER, "blue": USER})
    server, pair = ca.issue("gpupoold", "DNS:gpus.test"), ca.issue("anyone")
    daemon = launch(*HOST, "--config", config, *tls_flags(server, ca.cert))
    (folder / "token").write_bytes(f"\ufeff{token_of('red')}\r\n\r\n".encode())
    with Puppet(
        GPUPOOL_SERVERS=f"{daemon.tcp_address},{daemon.address}",
        GPUPOOL_TOKEN_FILE=folder / "token",
        GPUPOOL_TLS_CA=ca.cert,
        GPUPOOL_TLS_CERT=pair.cert,
        GPUPOOL_TLS_KEY=pair.key,
        GPUPOOL_TLS_SERVER_NAME="gpus.test",
    ) as puppet:
        for tenant, options in (("red", {}), ("blue", {"token": token_of("blue")})):
            puppet.do("connect", **options)
            puppet.do("lease", device=0)
            puppet.do("lease", device=1)
            puppet.do("use")
            assert [lease.tenant for lease in as_tenant(daemon, tenant).leases()] == [tenant] * 2
        for token in ("wrong-secret", ""):
            puppet.do("connect", token=token)
            assert "wrong-secret" not in puppet.fails("UNAUTHENTICATED", "", "lease")


def test_faults_in_the_servers_certificate(launch, folder, ca, puppet):
    daemon = launch(*HOST, *tls_flags(ca.server()))
    stranger = Authority(folder / "stranger")
    tls_failure(puppet, daemon, f"not signed by the CA in {stranger.cert} (", tls_ca=stranger.cert)
    tls_failure(puppet, daemon, "host name other", tls_ca=ca.cert, tls_server_name="other")
    tls_failure(puppet, daemon, "the server speaks TLS, and this client plain text")


@pytest.mark.parametrize(
    ("start", "end", "words"),
    [(-2 * DAY, -DAY, "server's certificate expired at 20"), (DAY, 2 * DAY, "not valid until 20")],
)
def test_a_servers_certificate_out_of_date(ca, puppet, start, end, words):
    with stock_server(ca.server(start=start, end=end)) as server:
        tls_failure(puppet, server, words, tls_ca=ca.cert)


def test_faults_in_the_clients_certificate(launch, folder, ca, puppet):
    daemon = launch(*HOST, *tls_flags(ca.server(), ca.cert))
    puppet.do("connect", servers=daemon.tcp_address, tls_ca=ca.cert)
    puppet.fails("UNAUTHENTICATED", "needs a client certificate", "lease")
    with stock_server(ca.server(), ca.cert) as server:
        tls_failure(puppet, server, "requires a client certificate", tls_ca=ca.cert)
    for options, words in (
        (own(Authority(folder / "stranger").issue("red")), "refused the client certificate"),
        (own(ca.issue("red", start=-2 * DAY, end=-DAY)), "client certificate expired at"),
    ):
        tls_failure(puppet, daemon, words, tls_ca=ca.cert, **options)


def test_tls_to_a_plain_port_and_to_a_dead_one(launch, ca, puppet):
    daemon = launch(*HOST, "--listen", "127.0.0.1:0")
    tls_failure(puppet, daemon, "does not speak TLS", tls_ca=ca.cert)
    daemon.stop()
    puppet.fails("UNAVAILABLE", "is gpupoold running?", "lease")


def test_bad_settings_fail_at_once(folder, ca, puppet):
    pair, other = ca.issue("red"), ca.issue("blue")
    locked, missing = folder / "locked", folder / "missing"
    check("openssl", "pkey", "-in", pair.key, "-aes128", "-passout", "pass:word", "-out", locked)
    (folder / "blank").write_text("\n")
    (folder / "two").write_text("hush\nhush\n")
    (folder / "wide").write_text("hush", encoding="utf-16")
    tls = {"tls_ca": ca.cert, **own(pair)}
    for status, words, options in (
        ("TLS_FAILED", f"CA file {missing}: cannot read it (No such", {"tls_ca": missing}),
        ("TLS_FAILED", "Is a directory", {"tls_ca": folder}),
        ("TLS_FAILED", "no PEM certificate", {"tls_ca": pair.key}),
        ("TLS_FAILED", f"certificate file {missing}", tls | {"tls_cert": missing}),
        ("TLS_FAILED", "does not match the certificate", tls | {"tls_key": other.key}),
        ("TLS_FAILED", "without a passphrase", tls | {"tls_key": locked}),
        ("INVALID_ARGUMENT", "go together", tls | {"tls_key": ""}),
        ("INVALID_ARGUMENT", "no CA", own(pair)),
        ("INVALID_ARGUMENT", "server name", tls | {"tls_server_name": "a b"}),
        ("INVALID_ARGUMENT", f"token file {missing}: cannot read", {"token_file": missing}),
        ("INVALID_ARGUMENT", "it is empty", {"token_file": folder / "blank"}),
        ("INVALID_ARGUMENT", "on one line", {"token_file": folder / "two"}),
        ("INVALID_ARGUMENT", "not UTF-8", {"token_file": folder / "wide"}),
        ("INVALID_ARGUMENT", "printable ASCII", {"token": "hush\x01é"}),
        ("INVALID_ARGUMENT", "longer than 4096", {"token": "hush" * 1025}),
        ("INVALID_ARGUMENT", "not both", {"token": "hush", "token_file": missing}),
    ):
        message = puppet.fails(status, words, "connect", servers=folder / "sock", **options)
        assert "hush" not in message
    with Puppet(GPUPOOL_INSECURE="maybe") as unsure:
        unsure.fails("INVALID_ARGUMENT", "GPUPOOL_INSECURE", "connect", servers=folder / "sock")


def test_an_openssl_config_that_allows_no_tls_is_named(launch, folder, ca):
    only_base = "openssl_conf = a\n[a]\nproviders = b\n[b]\nbase = c\n[c]\nactivate = 1\n"
    config = replace(folder / "openssl.cnf", only_base)
    daemon = launch(*HOST, *tls_flags(ca.server()))
    devices = (CLI, "devices", "--server", daemon.tcp_address)
    for result in (
        run(DAEMON, "--check-config", *tls_flags(ca.server()), OPENSSL_CONF=config),
        run(*devices, OPENSSL_CONF=config, GPUPOOL_TLS_CA=ca.cert),
    ):
        assert result.returncode > 0 and "check OPENSSL_CONF" in result.stderr, result.stderr
    # A client without a CA looks whether the server wants TLS.
    assert run(*devices, OPENSSL_CONF=config).returncode == run(*devices).returncode > 0


def test_a_lease_outlives_its_token(launch, folder, puppet):
    def allow(*tokens):
        hashes = [sha256(token) for token in tokens]
        return write_config(
            folder / "config", {"red": USER | {"token_sha256": hashes}, "blue": USER}
        )

    daemon = launch(*HOST, "--config", allow("old", "new"))
    puppet.do("connect", servers=daemon.address, token_file=replace(folder / "token", "old\n"))
    puppet.do("lease")
    (folder / "token").write_text("")
    puppet.do("use")
    (folder / "token").unlink()
    puppet.do("use")

    replace(folder / "token", "new\n")
    allow("new")
    reload(daemon)
    outlive_ttl(as_tenant(daemon, "blue"))
    puppet.do("use")


def test_a_lease_outlives_its_certificate(launch, folder, ca, puppet):
    def allow(*names):
        red = USER | {"certificate_name": list(names)}
        return write_config(folder / "config", {"red": red, "blue": USER})

    old, new = ca.issue("old"), ca.issue("new")
    daemon = launch(*HOST, "--config", allow("old", "new"), *tls_flags(ca.server(), ca.cert))
    puppet.do("connect", servers=daemon.tcp_address, tls_ca=ca.cert, **own(old))
    puppet.do("lease")
    replace(old.cert, new.cert.read_text())
    puppet.do("use")  # Its first copy connects, while the files are no pair.

    replace(old.key, new.key.read_text())
    allow("new")
    reload(daemon)
    outlive_ttl(as_tenant(daemon, "blue"))
    puppet.do("use")


def test_a_replaced_ca_is_picked_up(launch, folder, ca, puppet):
    daemon = launch(*HOST, *tls_flags(ca.server()))
    trusted = replace(folder / "trusted", Authority(folder / "former").cert.read_text())
    tls_failure(puppet, daemon, "not signed", tls_ca=trusted)
    replace(trusted, trusted.read_text() + ca.cert.read_text())
    puppet.do("lease")
