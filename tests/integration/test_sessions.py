"""Sessions and fences, as a stock client sees them."""

import re
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest

from support.paths import MIB
from support.processes import wait_until
from support.trust import token_of, write_config
from support.wire import TIMEOUT, message, refused, span

RUNNING, SUCCEEDED, FAILED, FORGOTTEN = range(1, 5)


def header(session, epoch):
    return [("gpupool-session", f"{session}.{epoch}")]


def call(api, method, metadata, **fields):
    return api.stub(method)(fields, timeout=TIMEOUT, metadata=metadata)


def counter(daemon, name):
    return int(re.search(rf"^gpupool_{name} (\d+)$", daemon.http("/metrics"), re.M)[1])


@pytest.fixture
def served(launch):
    return launch("--backend=host", "--metrics=127.0.0.1:0")


def test_a_fence_tells_what_a_call_did_and_keeps_late_ones_out(served):
    api, lease = served.api, served.api.lease()
    session = api.OpenSession().session_id
    request = {"lease_id": lease, "specs": [{"size_bytes": 1}]}
    reply = call(api, "Allocate", header(session, 1), **request)
    for _ in range(2):
        verdict = api.Fence(session_id=session, epoch=1)
        assert verdict.outcome == SUCCEEDED
        assert message("AllocateResponse").FromString(verdict.reply) == reply

    assert api.Fence(session_id=session, epoch=3).outcome == FAILED
    for epoch in (0, 1, 2, 3):
        with refused("CANCELLED", f"past epoch {epoch}"):
            call(api, "Allocate", header(session, epoch), **request)
    assert api.Fence(session_id=session, epoch=1).outcome == FAILED
    assert len(api.allocations()) == 1
    assert (counter(served, "sessions"), counter(served, "fenced_calls_total")) == (1, 4)

    with refused("INVALID_ARGUMENT", "no specs"):
        call(api, "Allocate", header(session, 4), lease_id=lease)
    assert api.Fence(session_id=session, epoch=4).outcome == FAILED


def test_a_fence_cancels_its_call_and_can_wait_for_the_driver(fake, folder):
    api = fake("t4", FAKE_CUDA_FAULTS=f"cuMemsetD8Async:@{folder}/hold:hold").api
    block = api.allocate(api.lease(), 64 * MIB)
    session, other = (api.OpenSession().session_id for _ in range(2))
    (folder / "hold").touch()
    try:
        request = {"range": span(block), "value": 1}
        fill = api.stub("Fill").future(request, metadata=header(session, 1))
        wait_until((folder / "hold.held").exists)
        with refused("CANCELLED", "still running"):
            call(api, "GetMemoryStats", header(session, 2))
        assert api.Fence(session_id=session, epoch=1).outcome == RUNNING
        waiting = api.start("Fence", {"session_id": session, "epoch": 1, "wait": True})
        assert call(api, "GetMemoryStats", header(other, 1)).stats.uuid
        assert not waiting.done()
    finally:
        (folder / "hold").unlink()
    assert waiting.result().outcome == FAILED and fill.code().name == "CANCELLED"
    assert api.read(block, 63 * MIB) == bytes(MIB)


def test_a_fence_ends_a_wait_for_a_name(served):
    api = served.api
    session = api.OpenSession().session_id
    request = {"lease_id": api.lease(), "name": "n", "mode": "OPEN_MODE_WAIT"}
    opening = api.stub("OpenName").future(request, metadata=header(session, 1))
    assert api.Fence(session_id=session, epoch=1, wait=True).outcome == FAILED
    assert opening.code().name == "CANCELLED"


def test_a_write_that_a_fence_cuts_short_has_failed(host):
    api = host.api
    block, session = api.allocate(api.lease(), 2), api.OpenSession().session_id
    is_fenced = threading.Event()

    def halves():
        yield {"ranges": [span(block, 0, 1)], "data": b"a"}
        is_fenced.wait()

    with ThreadPoolExecutor(1) as thread:
        thread.submit(api.stub("Write"), halves(), metadata=header(session, 1))
        wait_until(lambda: api.read(block) == b"a\0")
        verdict = api.Fence(session_id=session, epoch=1, wait=True)
        is_fenced.set()
    assert verdict.outcome == FAILED


def test_a_tenants_sessions_are_its_own_and_bounded(launch, folder):
    config = write_config(folder / "config", {"ann": {}, "bob": {}})
    daemon = launch("--backend=host", "--metrics=127.0.0.1:0", "--config", config)
    api = daemon.api
    ann, bob = ([("authorization", f"Bearer {token_of(name)}")] for name in ("ann", "bob"))
    oldest, bobs = (call(api, "OpenSession", who).session_id for who in (ann, bob))
    assert call(api, "Fence", ann, session_id=bobs, epoch=9).outcome == FORGOTTEN
    with refused("CANCELLED", "no session"):
        call(api, "ListLeases", ann + header(bobs, 1))

    name = {"lease_id": call(api, "AcquireLease", ann, ttl={"seconds": 600}).lease.id, "name": "n"}
    call(api, "OpenName", ann, mode="OPEN_MODE_CREATE", **name)
    api.stub("SealName")(name | {"metadata": bytes(2 * MIB)}, metadata=ann)
    for _ in range(40):
        call(api, "OpenName", ann + header(call(api, "OpenSession", ann).session_id, 1), **name)
    assert counter(daemon, "sessions") == 32
    assert counter(daemon, "evicted_sessions_total") == 10

    with refused("CANCELLED", "no session"):
        call(api, "ListLeases", ann + header(oldest, 1))
    assert call(api, "Fence", ann, session_id=oldest, epoch=1).outcome == FORGOTTEN
    call(api, "ListLeases", bob + header(bobs, 1))


@pytest.mark.parametrize("value", ["", "1", "1.", ".1", "a.1", "1.-1", "1.2.3", "1." + "9" * 99])
def test_a_malformed_header_is_refused(host, value):
    with refused("INVALID_ARGUMENT", "ID.EPOCH"):
        call(host.api, "ListLeases", [("gpupool-session", value)])


def test_a_fence_cannot_be_in_a_session(host):
    session = host.api.OpenSession().session_id
    with refused("INVALID_ARGUMENT", "cannot be made in a session"):
        call(host.api, "Fence", header(session, 1), session_id=session, epoch=1, wait=True)


def test_the_first_errors_of_a_kind_show_as_a_rise(served):
    series = 'gpupool_rpc_errors_total{method="Allocate",reason="LEASE_LOST"}'
    assert f"{series} 0\n" in served.http("/metrics")
    with refused("NOT_FOUND", reason="LEASE_LOST"):
        served.api.allocate(1, 1)
    assert f"{series} 1\n" in served.http("/metrics")
