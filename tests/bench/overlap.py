"""Whether the network and the DMA overlap, on the fake driver with a MODELLED bus.

The bus is made as fast as a copy without it. There overlap matters most: with none, a copy takes
the sum of the two times, and with all it takes the longer, which is half of that.
"""

import statistics

from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import MIB
from support.processes import fake_driver

SIZE = 256 * MIB
WAYS = ("write", "read")


def client_of(stage, **settings):
    client = stage.library(stage.daemon("--backend", "cuda", **fake_driver("h100", **settings)))
    client.ask("prepare", SIZE)
    return client


def milliseconds(worker, way):
    return lambda: worker.ask(way)[0] / 1e6


with Results(__file__) as results, Stage() as stage:
    alone = client_of(stage)
    bus_ms = statistics.median(alone.ask("write", 3) + alone.ask("read", 3)) / 1e6
    rate = round(SIZE / bus_ms * 1000)
    clients = {"alone": alone, "both": client_of(stage, FAKE_CUDA_BUS=rate)}
    measures = {
        (k, way): milliseconds(client, way) for k, client in clients.items() for way in WAYS
    }
    got = interleave(measures, rounds=9)

    for way in WAYS:
        title = f"{way.title()} 256 MiB, modelled bus of {rate / 1e9:.2f} GB/s"
        both, network = got["both", way], got["alone", way]
        sums, longer = [ms + bus_ms for ms in network], [max(ms, bus_ms) for ms in network]
        # Three quarters of the sum is half of the way from no overlap to all of it.
        results.compare(title, "ms", both, "network plus bus", sums, ("<=", 0.75))
        results.compare(title, "ms", both, "the longer of the two", longer)
