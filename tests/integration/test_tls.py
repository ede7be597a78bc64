"""TLS on the daemon's TCP listeners, with stock clients."""

import json
import subprocess
import time

import grpc
import pytest

from support.paths import DAEMON, GIB, MIB
from support.processes import check, environment, run, tool, wait_until
from support.trust import (
    DAY,
    Authority,
    Pair,
    TrustedApi,
    as_tenant,
    events,
    reload,
    replace,
    tls_flags,
    token_of,
    write_config,
)
from support.wire import Api, refused, span

HOST = ("--backend", "host", "--host-memory", "2GiB")


@pytest.fixture(scope="module")
def ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "ca")


@pytest.fixture(scope="module")
def other_ca(tmp_path_factory):
    return Authority(tmp_path_factory.mktemp("tls") / "other")


@pytest.fixture(scope="module")
def pair(ca):
    return ca.server()


def connects(api):
    try:
        return api.Check().status == 1
    except grpc.RpcError as error:
        assert error.code().name == "UNAVAILABLE"
        return False


def test_tcp_speaks_only_tls_and_the_socket_stays_plain(launch, folder, ca, other_ca, pair):
    config = write_config(folder / "ini", {"ann": {}})
    daemon = launch(*HOST, *tls_flags(pair), "--config", config, "--log-format", "json")
    api = TrustedApi(daemon.tcp_address, token_of("ann"), ca.cert)
    block = api.allocate(api.lease(), 3 * MIB)
    api.write(block, b"abc" * MIB)
    assert as_tenant(daemon, "ann").read(block) == api.read(block) == b"abc" * MIB
    with refused("UNAUTHENTICATED", "needs a token"):
        TrustedApi(daemon.tcp_address, ca=ca.cert).ListDevices()
    assert not connects(Api(daemon.tcp_address))
    assert not connects(TrustedApi(daemon.tcp_address, ca=other_ca.cert))
    # Every line is JSON, gRPC's own complaints too.
    assert wait_until(lambda: events(daemon, "call_refused"))[0]["peer"].startswith("127.0.0.1:")


def test_grpcurl_works_over_tls_with_a_token(launch, folder, ca, pair):
    daemon = launch(*HOST, *tls_flags(pair), "--config", write_config(folder / "ini", {"ann": {}}))
    grpcurl = [tool("grpcurl"), "-cacert", ca.cert]
    call = [daemon.tcp_address, "gpupool.v1.DeviceService/GetMemoryStats"]
    reply = check(*grpcurl, "-H", f"authorization: Bearer {token_of('ann')}", *call)
    assert json.loads(reply)["stats"]["deviceTotalBytes"] == str(2 * GIB)
    assert "needs a token" in run(*grpcurl, *call).stderr


def test_a_tenant_shows_a_token_or_a_certificate(launch, folder, ca, other_ca, pair):
    names = ["Ann Lee", "ann.example", "spiffe://example/ann"]
    tenants = {"ann": {"certificate_name": names}, "bob": {"certificate_name": "bob"}}
    config = write_config(folder / "ini", tenants)
    daemon = launch(*HOST, *tls_flags(pair, ca.cert), "--config", config)

    def expect(code, words, pair=None, token=None):
        with refused(code, words):
            TrustedApi(daemon.tcp_address, token, ca.cert, pair).TrimPool()

    ann = ca.issue("Ann Lee")
    for own in (ann, ca.issue("x", "DNS:y", "DNS:ann.example"), ca.issue("x", f"URI:{names[2]}")):
        expect("PERMISSION_DENIED", "tenant ann", own)
    expect("PERMISSION_DENIED", "tenant bob", token=token_of("bob"))
    expect("PERMISSION_DENIED", "tenant bob", ann, token_of("bob"))
    expect("UNAUTHENTICATED", "the token is no tenant's", ann, "wrong")
    expect("UNAUTHENTICATED", "the token is no tenant's", token="bob")
    expect("UNAUTHENTICATED", "needs a token or a client certificate")
    expect("UNAUTHENTICATED", 'certificate "Ann Le"', ca.issue("Ann Le"))
    expect("UNAUTHENTICATED", "no name in", ca.issue(token_of("ann")))
    expect("UNAUTHENTICATED", "two tenants", ca.issue("bob", "DNS:ann.example"))
    for bad in (other_ca.issue("bob"), ca.issue("bob", end=-60)):
        assert not connects(TrustedApi(daemon.tcp_address, ca=ca.cert, pair=bad))

    watch = TrustedApi(daemon.tcp_address, ca=ca.cert, pair=ann).WatchMemoryStats()
    next(watch)
    write_config(config, tenants | {"ann": {}})
    assert watch.code().name == "UNAUTHENTICATED"


def test_with_a_client_ca_and_no_tenants_tcp_needs_a_certificate(launch, folder, ca, pair):
    config = write_config(folder / "ini", {}, tls_client_ca=ca.cert)
    daemon = launch(*HOST, *tls_flags(pair), "--config", config)
    for _ in range(2):
        stranger = TrustedApi(daemon.tcp_address, "any", ca.cert)
        assert connects(stranger)
        with refused("UNAUTHENTICATED", "needs a client certificate"):
            stranger.ListDevices()
        TrustedApi(daemon.tcp_address, ca=ca.cert, pair=ca.issue("anyone")).TrimPool()
        daemon.api.TrimPool()
        # No reload opens it up.
        write_config(config, {})
        reload(daemon)
    assert "need a restart: tls_client_ca" in daemon.log


def test_a_new_client_ca_takes_the_old_ones_place(launch, folder, ca, other_ca, pair):
    bundle = replace(folder / "clients.crt", ca.cert.read_text())
    daemon = launch(*HOST, *tls_flags(pair, bundle))
    replace(bundle, other_ca.cert.read_text())
    reload(daemon)
    assert connects(TrustedApi(daemon.tcp_address, ca=ca.cert, pair=other_ca.issue("new")))
    assert not connects(TrustedApi(daemon.tcp_address, ca=ca.cert, pair=ca.issue("old")))


def test_a_secret_is_swapped_during_a_copy_of_1_gib(launch, folder, ca, other_ca, pair):
    def mount(version, pair):
        """As the kubelet does it."""
        (folder / version).mkdir()
        (folder / version / "tls.crt").write_bytes(pair.cert.read_bytes())
        (folder / version / "tls.key").write_bytes(pair.key.read_bytes())
        write_config(folder / version / "ini", {"ann": {}}, tls_cert="tls.crt", tls_key="tls.key")
        (folder / "..new").symlink_to(version)
        (folder / "..new").replace(folder / "..data")

    mount("..1", pair)
    for name in ("tls.crt", "tls.key", "ini"):
        (folder / name).symlink_to(f"..data/{name}")
    daemon = launch(*HOST, "--listen", "127.0.0.1:0", "--config", folder / "ini")
    api = TrustedApi(daemon.tcp_address, token_of("ann"), ca.cert)
    block = api.allocate(api.lease(), GIB)

    def pieces():
        for index in range(1024):
            if index == 512:
                mount("..2", other_ca.server())
                wait_until(lambda: connects(TrustedApi(daemon.tcp_address, ca=other_ca.cert)))
            yield {"ranges": [span(block, index * MIB, MIB)], "data": bytes([index % 251]) * MIB}

    assert api.Write(pieces()).written_bytes == GIB
    assert not connects(TrustedApi(daemon.tcp_address, ca=ca.cert))
    ends = [span(block, index * MIB + at, 1) for index in range(1024) for at in (0, MIB - 1)]
    anew = TrustedApi(daemon.tcp_address, token_of("ann"), other_ca.cert)
    read = b"".join(piece.data for piece in anew.Read(ranges=ends))
    assert read == bytes(index // 2 % 251 for index in range(2048))


def test_half_of_a_new_pair_changes_nothing(launch, folder, ca, other_ca, pair):
    own = Pair(
        replace(folder / "c", pair.cert.read_text()), replace(folder / "k", pair.key.read_text())
    )
    daemon = launch(*HOST, *tls_flags(own), "--listen", "127.0.0.2:0")
    new = other_ca.issue("gpupoold", "IP:127.0.0.1", "IP:127.0.0.2")
    replace(own.cert, new.cert.read_text())
    wait_until(lambda: "is not the key" in daemon.log)
    assert connects(TrustedApi(daemon.tcp_address, ca=ca.cert))
    replace(own.key, new.key.read_text())
    wait_until(lambda: "reloaded" in daemon.log)
    addresses = [line.split()[-3] for line in daemon.log.splitlines() if "with TLS" in line]
    assert [connects(TrustedApi(each, ca=other_ca.cert)) for each in addresses] == [True, True]


def test_a_certificate_that_is_not_valid_yet_is_taken_once_it_is(launch, folder, ca, pair):
    config = write_config(folder / "ini", {}, tls_cert=pair.cert, tls_key=pair.key)
    daemon = launch(*HOST, "--config", config)
    early = ca.server(start=3)
    write_config(config, {}, tls_cert=early.cert, tls_key=early.key)
    wait_until(lambda: "reloaded" in daemon.log)
    assert daemon.log.count("is not valid until") <= 1


def test_an_expired_certificate_is_logged_and_holds_no_lock_out_up(launch, folder, ca, pair):
    config = write_config(folder / "ini", {"ann": {}}, tls_cert=pair.cert, tls_key=pair.key)
    daemon = launch(*HOST, "--config", config)
    brief = ca.server(end=3)
    issued = time.monotonic()
    write_config(config, {"ann": {}}, tls_cert=brief.cert, tls_key=brief.key)
    wait_until(lambda: "expired" in daemon.log)
    if "reloaded" not in daemon.log:
        pytest.skip(f"it expired before it was read, {time.monotonic() - issued:.0f} s later")
    write_config(config, {"bob": {}}, tls_cert=brief.cert, tls_key=brief.key)
    reload(daemon)
    with refused("UNAUTHENTICATED"):
        as_tenant(daemon, "ann").ListDevices()
    assert daemon.log.count("the certificate in use has expired") == 1


def test_a_bad_tls_file_is_named_with_its_fault(folder, ca, pair):
    locked = folder / "locked.key"
    check("openssl", "pkey", "-in", pair.key, "-aes256", "-passout", "pass:abcd", "-out", locked)
    cut = replace(folder / "cut.crt", pair.cert.read_text() + ca.cert.read_text()[:200])
    expired = ca.server(end=-60)
    for flags, words in [
        (tls_flags(expired), f'{expired.cert}: the certificate "/CN=gpupoold" expired at 20'),
        (tls_flags(ca.server(start=DAY, end=2 * DAY)), "is not valid until"),
        (tls_flags(ca.server(key=("rsa:1024",))), "1024 bits is too weak"),
        (tls_flags(Pair(pair.cert, ca.key)), f"{ca.key} is not the key of"),
        (tls_flags(Pair(pair.cert, locked)), "has a passphrase"),
        (tls_flags(Pair(pair.key, pair.cert)), f"{pair.key} has no PEM certificate"),
        (tls_flags(Pair(pair.cert, pair.cert)), "has no PEM private key"),
        (tls_flags(Pair(cut, pair.key)), "certificate 2 is damaged"),
        (tls_flags(Pair(pair.cert, folder / "none")), "none: No such file"),
        (tls_flags(pair, pair.key), "has no PEM certificate"),
        (tls_flags(pair, expired.cert), "expired at"),
        (("--tls-cert", pair.cert), "need each other"),
        (("--tls-client-ca", ca.cert), "needs --tls-cert"),
    ]:
        result = run(DAEMON, "--check-config", *flags)
        assert result.returncode == 2 and words in result.stderr, result.stderr


@pytest.mark.parametrize(
    "flaw",
    [
        {"digest": "sha1"},
        {"use": "clientAuth"},
        {"key": ("ec", "-pkeyopt", "ec_paramgen_curve:secp256k1")},
    ],
    ids=["SHA-1", "for clients", "secp256k1"],
)
def test_a_certificate_that_no_client_would_take_is_refused(launch, folder, ca, pair, flaw):
    bad = ca.server(**flaw)
    words = f"{bad.cert}: no client could connect"
    result = run(DAEMON, "--check-config", *tls_flags(bad))
    assert result.returncode == 2 and words in result.stderr, result.stderr

    config = write_config(folder / "ini", {}, tls_cert=pair.cert, tls_key=pair.key)
    daemon = launch(*HOST, "--listen", "127.0.0.1:0", "--config", config)
    write_config(config, {}, tls_cert=bad.cert, tls_key=bad.key)
    wait_until(lambda: f"the old settings stay: {words}" in daemon.log)
    assert "reloaded" not in daemon.log and connects(TrustedApi(daemon.tcp_address, ca=ca.cert))


def test_pem_files_from_windows_work(launch, folder, ca):
    pair = ca.server(key=("rsa:2048",))
    both = folder / "both.pem"
    both.write_text("\ufeff" + pair.cert.read_text() + pair.key.read_text(), newline="\r\n")
    daemon = launch(*HOST, *tls_flags(Pair(both, both)))
    assert connects(TrustedApi(daemon.tcp_address, ca=ca.cert))


def test_beyond_loopback_needs_tls_and_tenants(folder, pair):
    tls, tenants = tls_flags(pair), ("--config", write_config(folder / "ini", {"ann": {}}))
    wide = (DAEMON, *HOST, "--listen", "0.0.0.0:7411")
    assert "needs tenants" in run(*wide, "--check-config", *tls).stderr
    assert "needs TLS" in run(*wide, "--check-config", *tenants).stderr
    check(*wide, "--check-config", *tls, *tenants)
    check(*wide, "--check-config", "--insecure")

    alone = ["unshare", "--net", "--map-root-user"]
    if run(*alone, "true").returncode != 0:
        pytest.skip("cannot make a network namespace")
    assert run(*alone, *wide, *tls[2:]).returncode == run(*alone, *wide, *tenants).returncode == 2
    command = [*alone, *wide, *tls[2:], *tenants]
    with subprocess.Popen(command, env=environment(), stderr=subprocess.PIPE, text=True) as daemon:
        try:
            assert any("listening on 0.0.0.0:7411 with TLS" in line for line in daemon.stderr)
        finally:
            daemon.terminate()
