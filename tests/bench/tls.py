"""A call and copies over TLS, beside raw TCP without it."""

from bench.harness.results import Results
from bench.harness.sweep import CALL, LARGEST, sweep
from bench.harness.workers import Stage
from support.paths import KIB, MIB

TARGETS = {CALL: ("<=", 1.4), 4 * KIB: None, MIB: None, LARGEST: (">=", 0.38)}

with Results(__file__) as results, Stage() as stage:
    ours = stage.library(stage.host_daemon("1GiB", tls=True), tls=True)
    sweep(results, ours, stage.tcp(), {}, TARGETS, rounds=7)
