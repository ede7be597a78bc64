"""Lists of servers, however they are separated, in each place that takes one."""

import json

import pytest

import gpupool
from support.paths import CLI
from support.processes import check


@pytest.fixture
def addresses(launch, folder):
    spaced = f"unix:{folder}/my sock"
    flags = ("--backend", "host", "--host-memory", "64MiB", "--listen")
    first, second = launch(*flags, "127.0.0.1:0"), launch(*flags, spaced)
    return [spaced, first.tcp_address, second.address]


def healthy(output):
    return [entry["server"] for entry in json.loads(output)["servers"]]


@pytest.mark.parametrize("separator", [" ", "\n", "\r\n", "\t", " , "])
def test_any_separator_works_everywhere(addresses, monkeypatch, separator):
    text = separator.join(addresses) + separator
    assert healthy(check(CLI, "health", "--json", "--server", text)) == addresses
    assert healthy(check(CLI, "health", "--json", GPUPOOL_SERVERS=text)) == addresses
    job = ("run", "--reserve", "2MiB", "--", CLI, "health", "--json")
    assert healthy(check(CLI, *job, GPUPOOL_SERVERS=text)) == addresses

    monkeypatch.setenv("GPUPOOL_SERVERS", text)
    for given in text, None:
        with gpupool.connect(given) as client:
            assert [entry.server for entry in client.health()] == addresses
