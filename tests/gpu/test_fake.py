"""The fake driver must be strict, or passing on it would prove nothing."""

import mmap
import os
import random
import signal
import socket
import time

import pytest

from gpu.puppet import READ, READ_WRITE, CudaError, Fd, Puppet, sanitizer_settings
from support import syscalls
from support.paths import BUILD, FAKE_CUDA, GIB, KIB, MIB
from support.processes import check, environment, fake_driver, run

SIZE = 2 * MIB
PORTABLE, DEVICEMAP, READ_ONLY = 1, 2, 8


@pytest.fixture(autouse=True)
def only_the_modes_that_a_test_names(monkeypatch):
    monkeypatch.delenv("GPUPOOL_TEST_FAKE_MODE", raising=False)


@pytest.mark.parametrize(
    ("question", "codes"),
    [
        ("misused_reservations", [1, 1, 1, 2, 1, 1]),
        ("misused_creates", [1, 1, 2, 101]),
        ("misused_mappings", [801, 1, 1, 1, 1, 1, 1, 1]),
        ("no_current_context", [0, 201, 201, 201, 201, 201, 201]),
        ("copy_to_unmapped_memory", [1, 0, 0]),
        ("copy_without_access", [1, 0, 0]),
        ("a_fault_and_other_devices", [0, 700, 700, 700, 700]),
        ("read_only_access", [0, 0, 0, 1, 0, 0]),
    ],
)
def test_misuse_is_refused_and_reported(question, codes):
    result = run(BUILD / "tests/probe", question, **fake_driver("t4,t4"))
    assert [int(line.split()[-1]) for line in result.stdout.splitlines()] == codes
    assert "fake_cuda: violation" in result.stderr


def test_new_memory_is_garbage():
    result = run(BUILD / "tests/probe", "fresh_memory", **fake_driver("t4"))
    assert result.stdout == "reads as zero: no\n"


@pytest.mark.parametrize(
    ("question", "answers"),
    [
        ("exported_fds", "no 1 1 0 1 1"),
        ("import_with_the_device_hidden", "101"),
        ("the_exporters_exit", "yes yes"),
        ("one_memfd_in_two_processes", "0 1 0 yes"),
        ("memory_after_an_importer_is_killed", "1.1GiB 0B"),
        ("sharing_times", "us us us us us us"),
    ],
)
def test_the_probe_asks_about_sharing(question, answers, folder):
    settings = fake_driver("t4,t4", FAKE_CUDA_STATE=folder / "gpus")
    lines = check(BUILD / "tests/probe", question, **settings).splitlines()
    assert [line.split()[-1] for line in lines] == answers.split()


@pytest.fixture
def spawn(folder):
    """Starts processes on one machine with two GPUs. Only a test that says so may misuse one."""
    puppets = []
    shared = {"FAKE_CUDA_STATE": folder / "gpus"} | sanitizer_settings(FAKE_CUDA / "libcuda.so.1")

    def start(*prefix, misuses=False, **settings):
        puppet = Puppet(environment(**fake_driver("t4,t4", **shared | settings)), prefix)
        puppets.append((puppet, misuses))
        puppet.free_bytes()  # Its context is charged by now.
        return puppet

    yield start
    logs = [(puppet.finish(), misuses) for puppet, misuses in puppets]
    for log, misuses in logs:
        assert ("fake_cuda: violation" in log) == misuses, log
        assert "Sanitizer" not in log and "Traceback" not in log, log


def refusal(call, *arguments):
    with pytest.raises(CudaError) as caught:
        call(*arguments)
    return caught.value.args[0]


def hand_over(maker, handle, taker):
    fd = maker.export(handle)
    try:
        return taker.take(fd)
    finally:
        os.close(fd)


@pytest.fixture
def memfd():
    fd = Fd(syscalls.memfd_create("test"))
    os.ftruncate(fd, SIZE)
    yield fd
    os.close(fd)


@pytest.mark.parametrize("state", [{}, {"FAKE_CUDA_STATE": ""}])
def test_processes_see_each_others_writes(spawn, state):
    maker, taker = spawn(**state), spawn(**state)
    handle = maker.create(SIZE)
    sides = [
        (maker, maker.map(handle, SIZE)),
        (taker, taker.map(hand_over(maker, handle, taker), SIZE)),
    ]
    span, chance = 128 * KIB, random.Random(5)
    model = bytearray(taker.read(sides[1][1], span))
    assert 0 not in model
    for _ in range(150):
        (writer, base), (reader, other_base) = chance.sample(sides, 2)
        unit = chance.choice([1, 32 * KIB])
        start, end = sorted(chance.sample(range(0, span + 1, unit), 2))
        data = chance.choice([chance.randbytes(end - start), chance.randbytes(1) * (end - start)])
        if len(set(data)) == 1 and chance.random() < 0.5:
            writer.must("cuMemsetD8_v2", base + start, data[0], len(data))
            writer.must("cuCtxSynchronize")
        else:
            writer.write(base + start, data)
        model[start:end] = data
        assert reader.read(other_base, span) == model


def test_memory_is_charged_once_until_its_last_holder_is_killed(spawn):
    watcher, maker, with_handle, with_mapping = (spawn() for _ in range(4))
    context_bytes = 104 * MIB
    free = watcher.free_bytes()
    handle = maker.create(GIB)
    maker.write(maker.map(handle, GIB), b"kept")
    hand_over(maker, handle, with_handle)
    taken = hand_over(maker, handle, with_mapping)
    address = with_mapping.map(taken, GIB)
    with_mapping.must("cuMemRelease", taken)
    assert watcher.free_bytes() == free - GIB

    maker.kill()
    spawn()  # It takes the maker's place in the usage file.
    assert watcher.free_bytes() == free - GIB
    with_handle.kill()
    assert watcher.free_bytes() == free - GIB + context_bytes
    assert with_mapping.read(address, 4) == b"kept"
    with_mapping.kill()
    assert watcher.free_bytes() == free + 2 * context_bytes


@pytest.mark.parametrize("state", [{}, {"FAKE_CUDA_STATE": ""}])
def test_an_fd_in_flight_or_a_handle_alone_holds_the_memory(spawn, state):
    maker, taker = spawn(**state), spawn(**state)
    free = maker.free_bytes()
    handle = maker.create(SIZE)
    fd = maker.export(handle)
    maker.must("cuMemRelease", handle)
    sender, receiver = socket.socketpair()
    with sender, receiver:
        socket.send_fds(sender, [b"x"], [fd])
        os.close(fd)
        assert maker.free_bytes() == free - SIZE
        fd = Fd(socket.recv_fds(receiver, 1, 1)[1][0])
    first, second = taker.take(fd), taker.take(fd)
    os.close(fd)
    taker.must("cuMemRelease", first)
    assert maker.free_bytes() == free - SIZE
    taker.must("cuMemRelease", second)
    assert maker.free_bytes() == free


def test_exportable_memory_runs_out_and_comes_back(spawn):
    maker = spawn()
    handle = maker.create(10 * GIB)
    assert refusal(maker.create, 10 * GIB) == refusal(maker.create, 10 * GIB, 0) == 2
    maker.must("cuMemRelease", handle)
    assert maker.create(10 * GIB) != handle


def test_zeroing_a_large_handle_costs_no_ram(spawn):
    maker = spawn()
    before = maker.resident_bytes()
    address = maker.map(maker.create(12 * GIB), 12 * GIB)
    maker.must("cuMemsetD8_v2", address, 0, 12 * GIB)
    assert maker.read(address + 12 * GIB - 8, 8) == bytes(8)
    assert maker.resident_bytes() - before < 8 * MIB


def test_sharing_crosses_namespaces(spawn):
    unshare = ["unshare", "--map-root-user", "--pid", "--net", "--mount", "--ipc", "--fork"]
    if run(*unshare, "true").returncode:
        pytest.skip("this user cannot make namespaces")
    watcher = spawn()
    free = watcher.free_bytes()
    maker, taker = spawn(*unshare), spawn(*unshare)  # Each is process 1.
    handle = maker.create(GIB)
    maker.write(maker.map(handle, GIB), b"across")
    address = taker.map(hand_over(maker, handle, taker), GIB)
    maker.finish()
    assert taker.read(address, 6) == b"across"
    assert watcher.free_bytes() == free - GIB - 104 * MIB
    taker.finish()
    assert watcher.free_bytes() == free


def test_import_finds_the_gpu_in_any_order_unless_it_is_hidden(spawn):
    maker, taker = spawn(), spawn(CUDA_VISIBLE_DEVICES="1,0")
    handle = maker.create(SIZE)
    maker.write(maker.map(handle, SIZE), b"found")
    taken = hand_over(maker, handle, taker)
    assert (maker.properties(handle), taker.properties(taken)) == ((1, 0), (1, 1))
    taker.must("cuCtxPushCurrent_v2", taker.retain(1))
    assert taker.read(taker.map(taken, SIZE, READ, 1), 5) == b"found"
    assert refusal(hand_over, maker, handle, spawn(CUDA_VISIBLE_DEVICES="1")) == 101


def test_import_refuses_what_a_client_may_pass_without_blaming_the_importer(spawn, memfd):
    puppet = spawn()
    sender, receiver = socket.socketpair()
    with sender, receiver:
        assert refusal(puppet.take, memfd) == refusal(puppet.take, Fd(receiver.fileno())) == 1
        socket.send_fds(sender, [bytes(32)], [memfd] * 3)
        assert refusal(puppet.take, Fd(receiver.fileno())) == 1
    assert refusal(puppet.map, hand_over(puppet, puppet.create(SIZE), puppet), 2 * SIZE) == 1


def test_only_a_handle_made_for_it_is_exported_and_its_fd_is_opaque(spawn):
    puppet = spawn(misuses=True)
    private, handle = puppet.create(SIZE, 0), puppet.create(SIZE)
    assert puppet.properties(private) == (0, 0)
    assert refusal(puppet.export, private) == 1
    assert refusal(puppet.export, hand_over(puppet, handle, puppet)) == 1
    assert puppet.export_is_inheritable(handle)
    fd = puppet.export(handle)
    with pytest.raises(OSError, match="No such device"):
        mmap.mmap(fd, SIZE)
    os.close(fd)


def test_a_gpu_that_cannot_export_says_so(spawn):
    able, unable = spawn(), spawn(FAKE_CUDA_MODE="no-export", misuses=True)
    assert [able.get("cuDeviceGetAttribute", number, 0) for number in (99, 103, 113)] == [1, 1, 1]
    assert unable.get("cuDeviceGetAttribute", 103, 0) == 0
    assert refusal(unable.create, SIZE) == 801


def test_read_only_access_is_enforced_and_can_change(spawn):
    maker, taker = spawn(), spawn(misuses=True)
    address = taker.map(hand_over(maker, maker.create(SIZE), taker), SIZE, READ)
    assert refusal(taker.write, address, b"no") == 1
    taker.allow(address, SIZE, READ_WRITE)
    taker.write(address, b"yes")
    taker.allow(address, SIZE, READ)
    assert taker.code("cuMemsetD8_v2", address, 0, 3) == 1
    assert taker.read(address, 3) == b"yes"


@pytest.mark.parametrize("kind", ["imported", "registered"])
def test_the_cpu_faults_on_a_device_address(spawn, memfd, kind):
    puppet = spawn("prlimit", "--core=0")
    if kind == "imported":
        address = puppet.map(hand_over(puppet, puppet.create(SIZE), puppet), SIZE)
    else:
        address = register(puppet, puppet.map_file(memfd, SIZE), DEVICEMAP)
    with pytest.raises(EOFError):
        puppet.touch(address, 16)
    assert puppet.process.wait() == -signal.SIGSEGV


def test_contexts_stack_and_count_their_retains(spawn):
    puppet = spawn(misuses=True)
    first, second = puppet.get("cuCtxGetCurrent"), puppet.retain(1)
    assert puppet.retain(1) == second
    puppet.must("cuDevicePrimaryCtxRelease_v2", 1)
    puppet.must("cuCtxPushCurrent_v2", second)
    assert puppet.get("cuCtxGetCurrent") == second != first
    puppet.must("cuDevicePrimaryCtxRelease_v2", 1)
    assert refusal(puppet.free_bytes) == puppet.code("cuCtxPushCurrent_v2", second) == 201
    assert [puppet.get("cuCtxPopCurrent_v2") for _ in range(2)] == [second, first]
    assert puppet.get("cuCtxGetCurrent") == 0
    assert refusal(puppet.get, "cuCtxPopCurrent_v2") == 201


def register(puppet, pointer, flags):
    puppet.must("cuMemHostRegister_v2", pointer, SIZE, flags)
    return puppet.get("cuMemHostGetDevicePointer_v2", pointer, 0)


def test_two_processes_register_one_memfd(spawn, memfd):
    writer, reader = spawn(), spawn()
    pointer = writer.map_file(memfd, SIZE)
    address = register(writer, pointer, PORTABLE | DEVICEMAP)
    assert address != pointer
    assert writer.get("cuMemHostGetDevicePointer_v2", pointer + 9, 0) == address + 9
    writer.write(address, b"shared")
    writer.must("cuMemsetD8_v2", address + 6, ord("!"), 2)
    assert os.pread(memfd, 8, 0) == b"shared!!"

    seen = register(reader, reader.map_file(memfd, SIZE, False), DEVICEMAP | READ_ONLY)
    block = reader.get("cuMemAlloc_v2", 8)
    reader.must("cuMemcpyDtoD_v2", block, seen, 8)
    assert reader.read(block, 8) == b"shared!!"


def test_misused_registrations_are_refused(spawn, memfd):
    puppet = spawn(misuses=True)
    pointer = puppet.map_file(memfd, SIZE, False)
    assert refusal(register, puppet, pointer, DEVICEMAP) == 1
    assert refusal(register, puppet, pointer, READ_ONLY) == 1  # It has no device address.
    assert puppet.code("cuMemHostRegister_v2", pointer + 4096, 4096, READ_ONLY) == 712
    assert [puppet.code("cuMemHostUnregister", pointer) for _ in range(2)] == [0, 713]
    address = register(puppet, pointer, DEVICEMAP | READ_ONLY)
    assert refusal(puppet.write, address, b"no") == 1
    assert puppet.code("cuMemcpyDtoH_v2", pointer, puppet.get("cuMemAlloc_v2", 8), 8) == 1
    puppet.must("cuMemHostUnregister", pointer)
    assert refusal(puppet.read, address, 1) == 1


def test_plain_calls_finish_no_sooner_than_they_promise(spawn, memfd):
    actor, watcher = spawn(), spawn()
    handle = actor.create(SIZE)
    address = actor.map(handle, SIZE)
    seen = watcher.map(hand_over(actor, handle, watcher), SIZE)
    actor.write(address, b"0000copy")
    other_stream = actor.get("cuStreamCreate", 1)
    for call, after in [
        (("cuMemcpyHtoD_v2", address, b"page", 4), b"page"),
        (("cuMemcpyDtoD_v2", address, address + 4, 4), b"copy"),
        (("cuMemsetD8_v2", address, ord("f"), 4), b"ffff"),
    ]:
        actor.must(*call)
        actor.must("cuStreamSynchronize", other_stream)
        assert watcher.read(seen, 4) != after
        actor.must("cuStreamSynchronize", 0)
        assert watcher.read(seen, 4) == after

    os.pwrite(memfd, b"held", 0)
    register(actor, pointer := actor.map_file(memfd, SIZE), DEVICEMAP)
    actor.must("cuMemcpyHtoD_v2", address, pointer, 4)
    assert watcher.read(seen, 4) == b"held"


def test_async_copies_take_pageable_memory(spawn, memfd):
    puppet = spawn()
    pointer, block = puppet.map_file(memfd, SIZE), puppet.get("cuMemAlloc_v2", 4)
    stream = puppet.get("cuStreamCreate", 1)
    os.pwrite(memfd, b"trip", 0)
    puppet.must("cuMemcpyHtoDAsync_v2", block, pointer, 4, stream)
    puppet.must("cuMemcpyDtoHAsync_v2", pointer + 4, block, 4, stream)
    assert os.pread(memfd, 4, 4) == bytes(4)
    puppet.must("cuStreamSynchronize", stream)
    assert os.pread(memfd, 4, 4) == b"trip"


def test_the_last_release_of_a_context_loses_its_work_and_registrations(spawn, memfd):
    puppet = spawn(misuses=True)
    register(puppet, puppet.map_file(memfd, SIZE), DEVICEMAP)
    puppet.must("cuMemsetD8_v2", puppet.get("cuMemAlloc_v2", 4), 0, 4)
    puppet.must("cuDevicePrimaryCtxRelease_v2", 0)
    log = puppet.finish()
    assert "discards work" in log and "destroys a registration" in log


def test_only_what_is_left_at_exit_is_a_leak(spawn, memfd):
    maker, tidy, careless = spawn(), spawn(), spawn()
    handle = maker.create(SIZE)
    for puppet in (careless, tidy):
        address = puppet.map(taken := hand_over(maker, handle, puppet), SIZE)
        puppet.must("cuMemRelease", taken)
        puppet.write(address, b"used")
        register(puppet, pointer := puppet.map_file(memfd, SIZE), DEVICEMAP)
    tidy.must("cuMemHostUnregister", pointer)
    tidy.must("cuMemUnmap", address, SIZE)
    tidy.must("cuMemAddressFree", address, SIZE)
    tidy.must("cuDevicePrimaryCtxRelease_v2", 0)
    assert tidy.finish() == ""
    assert careless.finish().replace("fake_cuda: leak: ", "").splitlines() == [
        "the context of device 0",
        "1 reservations or blocks",
        "1 mappings",
        "1 registrations of host memory",
    ]


def test_a_bus_that_is_no_size_is_reported():
    result = run(BUILD / "tests/probe", "fresh_memory", **fake_driver("t4", FAKE_CUDA_BUS="fast"))
    assert result.returncode == 2 and "FAKE_CUDA_BUS is not a size" in result.stderr


def test_two_streams_take_turns_on_the_modelled_bus(spawn):
    gpu = spawn(FAKE_CUDA_BUS="1MB")
    address, data = gpu.map(gpu.create(SIZE), SIZE), b"x" * 100_000
    streams = [gpu.get("cuStreamCreate", 1) for _ in range(2)]
    began = time.monotonic()
    for stream in streams:
        gpu.must("cuMemcpyHtoDAsync_v2", address, data, len(data), stream)
    gpu.must("cuStreamSynchronize", streams[1])
    assert time.monotonic() - began >= 0.2
    gpu.must("cuCtxSynchronize")
    assert gpu.read(address, len(data)) == data
    assert time.monotonic() - began >= 0.3


def test_page_tables_are_charged_at_the_first_mapping(spawn):
    gpu = spawn(FAKE_CUDA_MODE="awkward")
    free = gpu.free_bytes()
    for _ in range(2):
        gpu.map(gpu.create(SIZE), SIZE)
    assert gpu.free_bytes() == free - 2 * SIZE - 2 * MIB


@pytest.mark.parametrize(("mode", "cost"), [("", 0), ("awkward", 104 * MIB)])
def test_a_peer_reaches_only_what_it_is_granted(spawn, mode, cost):
    gpu, watcher = spawn(FAKE_CUDA_MODE=mode, misuses=True), spawn(CUDA_VISIBLE_DEVICES="1")
    granted, other = (gpu.map(gpu.create(SIZE), SIZE) for _ in range(2))
    free = watcher.free_bytes()
    gpu.allow(granted, SIZE, READ, 1)
    assert watcher.free_bytes() == free - cost
    gpu.write(granted, b"peer")
    gpu.must("cuCtxPushCurrent_v2", gpu.retain(1))
    assert gpu.read(granted, 4) == b"peer"
    assert refusal(gpu.write, granted, b"no") == refusal(gpu.read, other, 1) == 1


def test_a_wait_for_the_context_spoils_a_capture(spawn):
    gpu = spawn()
    stream = gpu.get("cuStreamCreate", 1)
    gpu.must("cuStreamBeginCapture_v2", stream, 0)
    assert gpu.code("cuCtxSynchronize") == 900
    assert gpu.code("cuStreamEndCapture", stream, bytes(8)) == 901
    gpu.must("cuCtxSynchronize")


@pytest.mark.parametrize(("mode", "code"), [("exclusive", 46), ("exclusive,mps", 0)])
def test_an_exclusive_gpu_has_one_context_unless_mps_shares_it(spawn, mode, code):
    spawn(FAKE_CUDA_MODE=mode)
    second = spawn(FAKE_CUDA_MODE=mode, CUDA_VISIBLE_DEVICES="1,0")
    assert second.code("cuDevicePrimaryCtxRetain", bytes(8), 1) == code


def test_the_older_call_does_not_name_a_mig_slice(spawn):
    for model, is_same in ("t4", True), ("mig", False):
        gpu = spawn(FAKE_CUDA_DEVICES=model)
        assert (gpu.uuid("cuDeviceGetUuid") == gpu.uuid("cuDeviceGetUuid_v2")) == is_same
