"""python -m gpupool.trace"""

import os
import pickle
import random
import sys

import pytest

from gpupool.trace import convert
from support.processes import run
from support.python import package_settings


def entry(action, address, size):
    return {"action": action, "addr": address, "size": size, "stream": 0, "frames": []}


def segment(device, address, *blocks):
    listed = [{"size": 512, "requested_size": size, "state": state} for size, state in blocks]
    return {"device": device, "address": address, "blocks": listed}


HISTORY = [
    entry("segment_alloc", 4096, 2 << 20),
    entry("alloc", 4096, 100),
    entry("free_requested", 4096, 100),
    entry("alloc", 4608, 200),
    entry("free_completed", 4096, 100),
    {"action": "oom", "size": 1 << 40, "device_free": 5},
    entry("free_completed", 9216, 7),
    entry("alloc", 4096, 300),
]
SEGMENTS = [
    segment(1, 4096, (300, "active_allocated"), (200, "active_allocated"), (9, "inactive")),
    segment(1, 8192, (50, "active_allocated")),
]
SNAPSHOT = {"segments": SEGMENTS, "device_traces": [[], HISTORY]}


@pytest.fixture
def save(tmp_path):
    def save(snapshot):
        data = snapshot if isinstance(snapshot, bytes) else pickle.dumps(snapshot)
        (tmp_path / "snapshot").write_bytes(data)
        return tmp_path / "snapshot"

    return save


def command(*words):
    return run(sys.executable, "-m", "gpupool.trace", *words, **package_settings())


def test_the_history_is_replayed_on_top_of_what_was_live_before_it(save, host, tmp_path):
    result = command(save(SNAPSHOT))
    assert (result.returncode, result.stderr) == (0, "")
    assert result.stdout.splitlines()[1:] == [
        "# 7 events; peak live bytes: 550",
        *["a 0 50", "a 1 7", "a 2 100", "a 3 200", "f 2", "f 1", "a 4 300"],
    ]
    assert command(save(SNAPSHOT), "-o", tmp_path / "trace").stdout == ""
    assert (tmp_path / "trace").read_text() == result.stdout
    assert host.cli("replay", tmp_path / "trace").returncode == 0
    assert host.api.stats().num_allocs == 5


def test_without_a_history_it_has_the_live_blocks(save):
    trace = convert(save(SEGMENTS))
    assert "no history" in trace and trace.endswith("a 0 300\na 1 200\na 2 50\n")


def test_one_of_several_devices_must_be_chosen(save):
    path = save({"segments": SEGMENTS, "device_traces": [[entry("alloc", 0, 8)], HISTORY]})
    assert convert(path, device=0).endswith("8\na 0 8\n")
    for device in None, 2, -1:
        with pytest.raises(ValueError, match="--device: 0, 1"):
            convert(path, device)


@pytest.mark.parametrize("protocol", [0, 5])
def test_nothing_in_the_pickle_runs(save, tmp_path, protocol):
    class MakesAFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    result = command(save(pickle.dumps(SNAPSHOT | {"more": MakesAFolder()}, protocol)))
    assert (result.returncode, result.stdout) == (1, "") and "posix.mkdir" in result.stderr
    assert not (tmp_path / "made").exists()


def test_a_wrong_file_is_named_and_nothing_is_lost(save, tmp_path):
    wrong = [b"", b"{}", 5, {}, [1], [{}], [], {"segments": 3}]
    for snapshot in [*wrong, {"device_traces": [[entry("alloc", 0, "1\nf 0")]]}]:
        with pytest.raises(ValueError, match="snapshot"):
            convert(save(snapshot))
    whole = pickle.dumps(SNAPSHOT)
    for length in random.Random(1).sample(range(len(whole)), 50):
        with pytest.raises(ValueError, match="not a memory snapshot"):
            convert(save(whole[:length]))
    assert "No such file" in command(tmp_path / "missing").stderr
    assert "overwrite" in command(save(whole), "-o", tmp_path / "snapshot").stderr
    assert (tmp_path / "snapshot").read_bytes() == whole
