"""What a newcomer copies or installs is safe as it stands."""

import configparser
import os
import re

import pytest

from support.paths import BUILD, DAEMON, ROOT
from support.processes import check, run


def test_no_example_in_the_daemons_help_serves_a_port_to_strangers(tmp_path):
    text = check(DAEMON, "--help").split("\n  --")[0]
    examples = re.findall(r"^(?:  |Example: )(gpupool.*)", text, re.M)
    assert examples
    for example in examples:
        script = f"cd {tmp_path}; PATH={BUILD}/bin; {example} --check-config"
        report = check("sh", "-c", script)
        if "--config" in example:
            assert "tenant admin" in report
        else:
            assert not re.search(r":\d+|/tmp/", example)


@pytest.fixture
def unit():
    unit = configparser.ConfigParser(strict=False, interpolation=None)
    unit.read(ROOT / "packaging/gpupoold.service")
    return unit


def test_the_units_default_socket_is_where_clients_look(unit):
    """The config that `gpupool init` writes listens there, and the unit's user is not root."""
    as_user = ["unshare", "--user"] if os.geteuid() == 0 else []
    if run(*as_user, "true").returncode != 0:
        pytest.skip("root cannot make a user namespace here")
    settings = unit["Service"].get("Environment", "").split()
    command = ["env", "--unset=XDG_RUNTIME_DIR", *settings, DAEMON, "--listen=default"]
    assert "unix:/run/gpupool/gpupool.sock" in check(*as_user, *command, "--check-config")


def test_the_unit_waits_for_the_network_and_keeps_trying(unit):
    for key in "Wants", "After":
        assert "network-online.target" in unit["Unit"][key].split()
    assert unit["Unit"]["StartLimitIntervalSec"] == "0"
    assert unit["Service"]["Restart"] == "on-failure"
    # A start that fails must not be repeated without a pause.
    assert "sleep 5" in unit["Service"]["ExecStopPost"]
