"""Looking up one name costs the same however many there are."""

import contextlib
import json
from concurrent.futures import ThreadPoolExecutor

import grpc
import pytest

from support.paths import CLI, GIB
from support.processes import check, run
from support.python import check_python
from support.trust import TrustedApi
from support.wire import message, refused

CREATE = 3


class Relay(grpc.GenericRpcHandler):
    """Passes calls on, and notes how many names each ListNames brought back."""

    def __init__(self, daemon, knows_filter):
        self.address = f"unix:{daemon.folder}/relay"
        self.channel, self.knows_filter = daemon.api.channel, knows_filter
        self.page_sizes = []

    def list_names(self, method, packed):
        request = message("ListNamesRequest").FromString(packed)
        if not self.knows_filter:
            request.ClearField("name")
        reply = self.channel.unary_unary(method)(request.SerializeToString(), timeout=60)
        self.page_sizes.append(len(message("ListNamesResponse").FromString(reply).names))
        return reply

    def service(self, details):
        def forward(requests, context):
            try:
                if details.method.endswith("/ListNames"):
                    yield self.list_names(details.method, next(requests))
                else:
                    yield from self.channel.stream_stream(details.method)(requests, timeout=60)
            except grpc.RpcError as error:
                context.set_trailing_metadata(error.trailing_metadata())
                context.abort(error.code(), error.details())

        return grpc.stream_stream_rpc_method_handler(forward)


@contextlib.contextmanager
def relayed(daemon, knows_filter):
    relay = Relay(daemon, knows_filter)
    server = grpc.server(ThreadPoolExecutor(4), [relay])
    server.add_insecure_port(relay.address)
    server.start()
    try:
        yield relay
    finally:
        server.stop(None)


def begin_names(api, names):
    lease = api.lease()
    for name in names:
        api.OpenName(lease_id=lease, name=name, mode=CREATE)


@pytest.mark.parametrize("knows_filter", [True, False])
def test_put_get_and_rm_ask_for_their_name_alone(host, folder, knows_filter):
    begin_names(host.api, (f"model-{i}" for i in range(1100)))
    (folder / "in").write_text("weights")
    with relayed(host, knows_filter) as relay:
        server = ["--server", relay.address]
        check(CLI, "put", folder / "in", "--name", "model", *server)
        assert check(CLI, "get", "model", "-", *server) == "weights"
        check(CLI, "rm", "model", *server)
        assert "there is no name" in run(CLI, "get", "model", "-", *server).stderr
    if knows_filter:
        assert relay.page_sizes == [0, 1, 1, 0]
    else:
        assert sum(relay.page_sizes) > 4000


LOOK_UP = """
import json
with gpupool.connect() as client:
    found = [client.device().names(name) for name in ("ab", "abcd", None)]
    print(json.dumps([sorted(info.name for info in names) for names in found]))
    try:
        client.device().names("")
    except gpupool.InvalidArgumentError:
        sys.exit(0)
sys.exit("an empty name was looked up")
"""


@pytest.mark.parametrize("knows_filter", [True, False])
def test_python_looks_up_one_name(host, knows_filter):
    begin_names(host.api, ["a", "ab", "abc"])
    with relayed(host, knows_filter) as relay:
        found = json.loads(check_python(LOOK_UP, relay))
    assert found == [["ab"], [], ["a", "ab", "abc"]]
    assert relay.page_sizes == ([1, 0, 3] if knows_filter else [3, 3, 3])


def test_a_lookup_shows_a_user_its_own_name_and_an_admin_each_tenants(launch, folder):
    tenants = {"red": "user", "blue": "user", "ops": "admin"}
    config = folder / "gpupoold.ini"
    config.write_text(
        "".join(
            check(CLI, "token", name, "--role", role, "--output", folder / name)
            for name, role in tenants.items()
        )
    )
    daemon = launch("--config", config, "--backend", "host", "--host-memory", GIB)
    apis = {name: TrustedApi(daemon.address, (folder / name).read_text()) for name in tenants}
    for api in apis.values():
        begin_names(api, ["model", "other"])

    def owners(caller):
        found, token = [], ""
        while True:
            page = apis[caller].ListNames(name="model", page_size=1, page_token=token)
            found += [(name.tenant, name.name) for name in page.names]
            if not (token := page.next_page_token):
                return sorted(found)

    assert owners("red") == [("red", "model")]
    assert owners("ops") == [(tenant, "model") for tenant in sorted(tenants)]
    with refused("INVALID_ARGUMENT", "the limit is 512"):
        apis["red"].ListNames(name="n" * 513)
