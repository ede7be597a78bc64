"""What the daemon's relay costs a stock gRPC client, on a daemon with tenants, plain and over TLS.

The targets are against gpupoold 0.1.0, which had no relay: GPUPOOL_BENCH_DAEMON gives its path.
Without it, the baseline is this daemon with neither tenants nor TLS, where nothing is relayed.

The client is grpcio. It neither encodes nor decodes while it is timed, since that work is the same
for every daemon and would hide a difference.
"""

import os
import statistics
import time

from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import DAEMON, MIB
from support.trust import TrustedApi, token_of, write_config
from support.wire import METHODS, message, path_of, span

SIZE, CALLS = 128 * MIB, 300
TARGET = ("<=", 1.5)
KINDS = ("with tenants", "with tenants and TLS")
UNITS = {"GetMemoryStats": "µs", "Write 128 MiB": "ms", "Read 128 MiB": "ms"}


def seconds_of(action):
    started = time.perf_counter()
    action()
    return time.perf_counter() - started


class Client:
    def __init__(self, stage, program, kind):
        flags, tls, self.headers = ["--backend=host", "--host-memory=1GiB"], "TLS" in kind, []
        if "tenants" in kind:
            flags += ["--config", write_config(stage.folder / "config", {"ann": {}})]
            self.headers = [("authorization", f"Bearer {token_of('ann')}")]
        address = stage.daemon(*flags, tls=tls, program=program).tcp_address
        ca = stage.authority.cert if tls else None

        api = TrustedApi(address, token_of("ann"), ca)
        with api.channel:
            block = api.allocate(api.lease(), SIZE)
            api.Fill(range=span(block), value=1)
        self.read_request = message("ReadRequest")(ranges=[span(block)]).SerializeToString()
        self.chunks = [
            message("WriteRequest")(
                ranges=[span(block, at, MIB)], data=bytes(MIB)
            ).SerializeToString()
            for at in range(0, SIZE, MIB)
        ]
        self.channel = stage.enter_context(TrustedApi(address, ca=ca).channel)

    def call(self):
        stub = self.channel.unary_unary(path_of(METHODS["GetMemoryStats"]))
        times = [seconds_of(lambda: stub(b"", metadata=self.headers)) for _ in range(CALLS)]
        return statistics.median(times) * 1e6

    def write(self):
        stub = self.channel.stream_unary(path_of(METHODS["Write"]))
        return seconds_of(lambda: stub(iter(self.chunks), metadata=self.headers)) * 1e3

    def read(self):
        stub = self.channel.unary_stream(path_of(METHODS["Read"]))
        return (
            seconds_of(lambda: sum(map(len, stub(self.read_request, metadata=self.headers)))) * 1e3
        )


with Results(__file__) as results, Stage() as stage:
    released = os.environ.get("GPUPOOL_BENCH_DAEMON")
    baselines = {kind: (released, kind) if released else (DAEMON, "plain") for kind in KINDS}
    measures = {}
    for daemon in dict.fromkeys([*((DAEMON, kind) for kind in KINDS), *baselines.values()]):
        client = Client(stage, *daemon)
        for what, measure in zip(UNITS, (client.call, client.write, client.read), strict=True):
            measures[daemon, what] = measure
    got = interleave(measures, rounds=41)

    name, target = ("0.1.0", TARGET) if released else ("plain", None)
    for kind, baseline in baselines.items():
        for what, unit in UNITS.items():
            ours = got[(DAEMON, kind), what]
            results.compare(f"{what}, {kind}", unit, ours, name, got[baseline, what], target)
