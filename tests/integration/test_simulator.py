"""The guarantees that are about time, which tests/sim holds on a clock of its own."""

import re

from support.paths import BUILD
from support.processes import check


def occasions(name):
    report = check(BUILD / "tests/sim", "--seeds=24", "--steps=1000")
    return int(re.search(rf"^{name}\D+(\d+)", report, re.M)[1])


def test_a_dead_clients_memory_is_back_within_its_ttl_plus_a_second():
    assert occasions("expired_in_time") > 0


def test_a_hang_fails_readiness_within_30_s_and_liveness_after_minutes():
    assert occasions("hang_noticed") > 0
