"""Certificates, tenants' configs and clients that show who they are."""

import collections
import hashlib
import json
import signal
import time
from dataclasses import dataclass
from pathlib import Path

import grpc

from support.processes import check, tool, wait_until
from support.wire import Api

DAY = 24 * 3600
P256 = ("ec", "-pkeyopt", "ec_paramgen_curve:P-256")


@dataclass
class Pair:
    cert: Path
    key: Path


class Authority:
    """A CA in a folder of its own, made with the openssl command."""

    def __init__(self, folder: Path):
        folder.mkdir()
        self.folder, self.cert, self.key, self.count = (
            folder,
            folder / "ca.crt",
            folder / "ca.key",
            0,
        )
        (folder / "index").touch()
        (folder / "ca.cnf").write_text(
            f"[ca]\ndefault_ca=own\n[own]\ndatabase={folder}/index\nnew_certs_dir={folder}\n"
            "rand_serial=yes\nunique_subject=no\ndefault_md=sha256\ncopy_extensions=copy\n"
            "policy=any\n[any]\ncommonName=supplied\n"
        )
        check(
            *(tool("openssl"), "req", "-x509", "-nodes", "-newkey", *P256, "-days", 30),
            *("-subj", f"/CN={folder.name}", "-keyout", self.key, "-out", self.cert),
        )

    def issue(self, name, *alternatives, start=-DAY, end=DAY, key=P256, digest="sha256", use=None):
        """Valid from `start` to `end`, in seconds from now. An alternative is like DNS:host."""
        self.count += 1
        pair = Pair(self.folder / f"{self.count}.crt", self.folder / f"{self.count}.key")
        request = pair.cert.with_suffix(".csr")
        check(
            *("openssl", "req", "-nodes", "-newkey", *key, "-subj", f"/CN={name}"),
            *(("-addext", f"subjectAltName={','.join(alternatives)}") if alternatives else ()),
            *(("-addext", f"extendedKeyUsage={use}") if use else ()),
            *("-keyout", pair.key, "-out", request),
        )
        dates = [
            time.strftime("%Y%m%d%H%M%SZ", time.gmtime(time.time() + at)) for at in (start, end)
        ]
        check(
            *("openssl", "ca", "-batch", "-notext", "-config", self.folder / "ca.cnf"),
            *("-cert", self.cert, "-keyfile", self.key, "-in", request, "-out", pair.cert),
            *("-startdate", dates[0], "-enddate", dates[1], "-md", digest),
        )
        return pair

    def server(self, **options):
        return self.issue("gpupoold", "DNS:localhost", "IP:127.0.0.1", **options)


def tls_flags(pair, client_ca=None):
    """For a TLS listener on a free loopback port, which is the daemon's tcp_address."""
    flags = ("--listen", "127.0.0.1:0", "--tls-cert", pair.cert, "--tls-key", pair.key)
    return (*flags, "--tls-client-ca", client_ca) if client_ca else flags


def token_of(tenant):
    return f"secret-of-{tenant}"


def sha256(token):
    return hashlib.sha256(token.encode()).hexdigest()


def replace(path, text):
    """In one step, so that the daemon never sees half of it."""
    path.with_name("new").write_text(text)
    path.with_name("new").replace(path)
    return path


def write_config(path, tenants, **server):
    """`tenants` has each name's keys; a list repeats a key. A tenant's token is token_of(name)."""
    sections = {"server": server} | {
        f"tenant {name}": {"token_sha256": sha256(token_of(name))} | keys
        for name, keys in tenants.items()
    }
    lines = []
    for heading, keys in sections.items():
        lines.append(f"[{heading}]")
        for key, values in keys.items():
            lines += [f"{key} = {v}" for v in (values if isinstance(values, list) else [values])]
    return replace(path, "\n".join(lines) + "\n")


def reload(daemon):
    """Sends SIGHUP, and returns once the new settings are in effect."""
    before = daemon.log.count("reloaded the settings")
    daemon.process.send_signal(signal.SIGHUP)
    wait_until(lambda: daemon.log.count("reloaded the settings") > before, "the reload")


def events(daemon, name):
    """The events of one kind so far, from a daemon with --log-format json."""
    entries = map(json.loads, daemon.log.split("\n")[:-1])
    return [entry for entry in entries if entry.get("event") == name]


Details = collections.namedtuple("Details", "method timeout metadata credentials")


class Authorization(
    grpc.UnaryUnaryClientInterceptor,
    grpc.UnaryStreamClientInterceptor,
    grpc.StreamUnaryClientInterceptor,
    grpc.StreamStreamClientInterceptor,
):
    """gRPC's own call credentials need TLS, and a unix socket has none."""

    def __init__(self, value):
        self.metadata = [("authorization", value)]

    def add(self, proceed, details, request):
        return proceed(Details(details.method, details.timeout, self.metadata, None), request)

    intercept_unary_unary = intercept_unary_stream = add
    intercept_stream_unary = intercept_stream_stream = add


class TrustedApi(Api):
    """With a token, over TLS if there is a `ca`, and with the certificate of `pair`."""

    def __init__(self, address, token=None, ca=None, pair=None, scheme="Bearer"):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        if not ca:
            self.channel = grpc.insecure_channel(address, options)
            if token:
                header = Authorization(f"{scheme} {token}")
                self.channel = grpc.intercept_channel(self.channel, header)
            return
        own = (pair.key.read_bytes(), pair.cert.read_bytes()) if pair else ()
        credentials = grpc.ssl_channel_credentials(ca.read_bytes(), *own)
        if token:
            bearer = grpc.access_token_call_credentials(token)
            credentials = grpc.composite_channel_credentials(credentials, bearer)
        self.channel = grpc.secure_channel(address, credentials, options)


def as_tenant(daemon, tenant):
    return TrustedApi(daemon.address, token_of(tenant))
