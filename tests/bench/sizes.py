"""A call and copies of four sizes over loopback TCP, beside raw TCP and the peers."""

from bench.harness import peers
from bench.harness.results import Results
from bench.harness.sweep import CALL, LARGEST, sweep
from bench.harness.workers import Stage
from support.paths import KIB, MIB

KINDS = (peers.Ucx, peers.Nixl, peers.Valkey, peers.Mooncake)
TARGETS = {
    CALL: ("<=", 0.65),
    4 * KIB: ("<=", 0.65),
    64 * KIB: ("<=", 0.8),
    MIB: (">=", 1.0),
    LARGEST: (">=", 1.2),
}


def polling_tcp(stage):
    """A sleeping end's wake-up can be most of the baseline's time. This is the wire without it."""
    worker = stage.tcp()
    worker.ask("prepare", LARGEST)
    worker.ask("poll")
    worker.keep_to_turns()
    return worker


with Results(__file__) as results, Stage() as stage:
    others = peers.gather(results, stage, KINDS, lambda peer: peer.start(LARGEST))
    others["raw TCP, polling"] = polling_tcp(stage)
    sweep(results, stage.library(stage.host_daemon("1GiB")), stage.tcp(), others, TARGETS, rounds=7)
