"""The library on GPUs that differ, and on several at once. Only the fake driver has them all."""

import pytest

from support.cuda import check_cuda_program
from support.processes import fake_driver
from support.python import check_python


@pytest.fixture(params=["plain", "awkward"])
def run_program(request, launch, folder):
    """The daemon's first two GPUs are peers. A program may see them in another order."""

    def run_program(code, visible="0,1,2", **settings):
        machine = fake_driver("t4,t4,gtx1650", FAKE_CUDA_STATE=folder / "gpus")
        machine["FAKE_CUDA_MODE"] = request.param
        daemon = launch(**machine)
        check_cuda_program(code, daemon, **machine | settings | {"CUDA_VISIBLE_DEVICES": visible})

    return run_program


def test_a_peer_gpu_reaches_mapped_memory_until_it_is_sealed(run_program):
    run_program("""
        buffer = lease.alloc(MIB, mapped=True)
        use_gpu(1)
        cuda("cuMemsetD8Async", c_uint64(buffer.address), 7, c_size_t(MIB), None)
        lease.open_name("model", "create").seal([buffer])
        assert buffer.read(1) == get(buffer.address, 1) == b"\\7"
        assert access_of(buffer, 0) == access_of(buffer, 1) == READ and not access_of(buffer, 2)
    """)


def test_a_peer_that_cannot_be_granted_does_not_stop_a_mapping(run_program):
    run_program(
        """
        buffer = lease.alloc(MIB, mapped=True)
        assert (access_of(buffer, 0), access_of(buffer, 1)) == (READ_WRITE, 0)
        """,
        FAKE_CUDA_FAULTS="cuMemSetAccess:2:2",
    )


@pytest.mark.parametrize(("heap", "other"), [("device", 1), ("pinned", 2)])
def test_a_free_waits_for_every_gpu_that_reaches_the_memory(run_program, heap, other):
    run_program(f"""
        buffer = lease.alloc(MIB, heap="{heap}", mapped=True)
        use_gpu({other})
        cuda("cuMemsetD8Async", c_uint64(gpu_address(buffer)), 7, c_size_t(MIB), None)
        buffer.close()
        del buffer
        device.stats()
        cuda("cuCtxSynchronize")
    """)


def test_memory_is_mapped_under_another_ordinal(run_program):
    run_program(
        """
        buffer = lease.alloc(MIB, mapped=True)
        buffer.write(b"found")
        use_gpu(2)
        assert buffer.__dlpack_device__() == (2, 2) and get(buffer.address, 5) == b"found"
        """,
        visible="2,1,0",
    )


def test_only_the_devices_own_memory_is_wrapped_under_any_ordinal(run_program):
    run_program(
        """
        import struct

        def wrap(ordinal):
            handle, descriptor = c_uint64(), c_int()
            kind = struct.pack("4i16x", 1, 1, 1, ordinal)
            cuda("cuMemCreate", byref(handle), c_size_t(2 * MIB), kind, c_uint64(0))
            cuda("cuMemExportToShareableHandle", byref(descriptor), handle, 1, c_uint64(0))
            cuda("cuMemRelease", handle)
            try:
                return lease.wrap(descriptor.value, 2 * MIB).size_bytes
            except gpupool.InvalidArgumentError:
                return None

        assert [wrap(ordinal) for ordinal in range(3)] == [None, 2 * MIB, None]
        """,
        visible="1,0,2",
    )


@pytest.mark.parametrize(("mode", "is_capable"), [("plain", True), ("no-rdma", False)])
def test_mapped_memory_is_fit_for_rdma_where_the_gpu_is(launch, mode, is_capable):
    code = f"""
        buffer, found = lease.alloc(MIB, mapped=True), ctypes.c_bool()
        cuda("cuPointerGetAttribute", byref(found), 15, c_uint64(buffer.address))
        assert found.value == {is_capable}
    """
    machine = fake_driver("t4") | {"FAKE_CUDA_MODE": mode}
    check_cuda_program(code, launch(**machine), **machine)


def test_a_client_keeps_its_context_until_it_disconnects(fake):
    code = """
        import ctypes

        def has_context():
            driver, is_active = ctypes.CDLL("libcuda.so.1"), ctypes.c_int()
            flags = ctypes.byref(ctypes.c_uint())
            assert not driver.cuDevicePrimaryCtxGetState(0, flags, ctypes.byref(is_active))
            return is_active.value

        with gpupool.connect() as client:
            for _ in range(3):
                with client.device().lease() as lease:
                    lease.alloc(1, mapped=True)
                assert has_context()
        assert not has_context()
    """
    check_python(code, fake("t4"), **fake_driver("t4"))


@pytest.mark.parametrize("call", ["cuInit", "cuDevicePrimaryCtxRetain"])
def test_an_unknown_error_before_any_context_misuses_nothing(fake, call):
    code = """
        try:
            gpupool.connect().device().lease().alloc(1, mapped=True)
        except gpupool.NotMappableError as error:
            print(error)
    """
    machine = fake_driver("t4", FAKE_CUDA_FAULTS=f"{call}:1:999")
    assert f"{call} failed with CUDA error 999" in check_python(code, fake("t4"), **machine)
