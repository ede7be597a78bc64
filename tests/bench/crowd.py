"""Small reads by 64 client processes at once over loopback TCP, beside Valkey's GET.

Each client has its own connection and its own bytes, and waits for one read before the next.
"""

import functools

from bench.harness import peers
from bench.harness.measures import SPELL_SECONDS, percentile_us, together
from bench.harness.results import Results, interleave
from bench.harness.workers import Stage
from support.paths import KIB

CLIENTS, SIZE = 64, 4 * KIB
# Each row's title, its unit, how it follows from a spell's times, and its target.
ROWS = [
    ("all together", "a second", lambda times: len(times) / SPELL_SECONDS, (">=", 1)),
    ("99th percentile", "µs", percentile_us, ("<=", 1)),
]

with Results(__file__) as results, Stage() as stage:
    crowds = peers.gather(
        results, stage, [peers.Valkey], lambda peer: [peer.start(SIZE) for _ in range(CLIENTS)]
    )
    peer = next(iter(crowds), None)
    daemon = stage.host_daemon("1GiB")
    crowds["gpupool"] = [stage.library(daemon) for _ in range(CLIENTS)]
    for worker in crowds["gpupool"]:
        worker.ask("prepare", SIZE)
    measures = {name: functools.partial(together, crowd, "read") for name, crowd in crowds.items()}
    got = interleave(measures, rounds=9)

    for words, unit, figure_of, target in ROWS:
        title = f"{CLIENTS} clients' reads of 4 KiB, {words}"
        figures = {name: [figure_of(times) for times in rounds] for name, rounds in got.items()}
        if peer:
            results.compare(title, unit, figures["gpupool"], peer, figures[peer], target)
        else:
            results.amount(title, unit, figures["gpupool"])
