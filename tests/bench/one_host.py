"""A call and copies over a unix socket, beside raw TCP and the peers that use shared memory."""

from bench.harness import peers
from bench.harness.results import Results
from bench.harness.sweep import CALL, LARGEST, sweep
from bench.harness.workers import Stage
from support.paths import KIB, MIB

KINDS = (peers.Ucx, peers.Nixl)
TARGETS = {CALL: ("<=", 0.1), 4 * KIB: ("<=", 0.1), 64 * KIB: None, MIB: None, LARGEST: (">=", 2)}

with Results(__file__) as results, Stage() as stage:
    others = peers.gather(results, stage, KINDS, lambda peer: peer.start(LARGEST, one_host=True))
    daemon = stage.host_daemon("1GiB")
    ours = stage.library(daemon, GPUPOOL_SERVERS=daemon.address)
    sweep(results, ours, stage.tcp(), others, TARGETS, rounds=7)
