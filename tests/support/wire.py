"""An independent client: stock grpcio, with messages made from the descriptor set."""

import contextlib

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

from support.paths import BUILD, MIB

FILES = descriptor_pb2.FileDescriptorSet.FromString(
    (BUILD / "generated/gpupool.binpb").read_bytes()
).file
POOL = descriptor_pool.DescriptorPool()
for file in FILES:
    POOL.Add(file)

METHODS = {
    method.name: method
    for file in FILES
    for service in POOL.FindFileByName(file.name).services_by_name.values()
    for method in service.methods
}
# Made now, and kept: protobuf can crash when threads race to make a class.
CLASSES = message_factory.GetMessageClassesForFiles([file.name for file in FILES], POOL)
TIMEOUT = 60
HEAPS = {1: "device", 2: "pinned", 3: "write_combined", 4: "managed"}


def message(name):
    return CLASSES[name if "." in name else f"gpupool.v1.{name}"]


def path_of(method):
    return f"/{method.containing_service.full_name}/{method.name}"


def error_info(error):
    details = dict(error.trailing_metadata())["grpc-status-details-bin"]
    status = message("google.rpc.Status").FromString(details)
    assert (status.code, status.message) == (error.code().value[0], error.details())
    return message("google.rpc.ErrorInfo").FromString(status.details[0].value)


@contextlib.contextmanager
def refused(code, words="", reason=None):
    """Expects a status, the reason for programs (by default the code's name), and some words."""
    with pytest.raises(grpc.RpcError) as caught:
        yield
    error = caught.value
    assert error.code().name == code, error.details()
    assert words in error.details()
    info = error_info(error)
    assert (info.domain, info.reason) == ("gpupool", reason or code)


def lease_lost():
    return refused("NOT_FOUND", "no lease", "LEASE_LOST")


def about(size):
    """For a GPU's free memory, of which the driver takes some for page tables as it likes."""
    return pytest.approx(size, abs=8 * MIB)


def out_of_memory(words=""):
    return refused("RESOURCE_EXHAUSTED", words, "OUT_OF_MEMORY")


def span(block, offset=0, size=None):
    """The fields of a Range within an Allocation."""
    return {
        "lease_id": block.lease_ids[0],
        "allocation_id": block.id,
        "offset": offset,
        "size_bytes": block.size_bytes - offset if size is None else size,
    }


class Api:
    """Each RPC is a method that takes its request's fields; the rest are short cuts."""

    def __init__(self, address):
        options = [("grpc.enable_http_proxy", 0), ("grpc.use_local_subchannel_pool", 1)]
        self.channel = grpc.insecure_channel(address, options=options)

    def stub(self, name):
        method = METHODS[name]
        shape = "_".join(
            "stream" if streams else "unary"
            for streams in (method.client_streaming, method.server_streaming)
        )
        return getattr(self.channel, shape)(
            path_of(method),
            request_serializer=lambda fields: (
                fields
                if isinstance(fields, bytes)
                else message(method.input_type.full_name)(**fields).SerializeToString()
            ),
            response_deserializer=message(method.output_type.full_name).FromString,
        )

    def __getattr__(self, name):
        if name not in METHODS:
            raise AttributeError(name)
        if METHODS[name].client_streaming:
            return lambda requests: self.stub(name)(iter(requests), timeout=TIMEOUT)
        return lambda **fields: self.stub(name)(fields, timeout=TIMEOUT)

    def start(self, name, request):
        """A call under way, as a future."""
        return self.stub(name).future(request, timeout=TIMEOUT)

    def lease(self, seconds=600, **fields):
        return self.AcquireLease(ttl={"seconds": seconds}, **fields).lease.id

    def allocate(self, lease, size, **spec):
        return self.Allocate(lease_id=lease, specs=[{"size_bytes": size, **spec}]).allocations[0]

    def free(self, block):
        self.Free(lease_id=block.lease_ids[0], allocation_ids=[block.id])

    def write(self, block, data, offset=0):
        pieces = ((at, data[at : at + MIB]) for at in range(0, len(data), MIB))
        reply = self.Write(
            {"ranges": [span(block, offset + at, len(piece))], "data": piece}
            for at, piece in pieces
        )
        assert reply.written_bytes == len(data)

    def read(self, block, offset=0, size=None):
        return b"".join(piece.data for piece in self.Read(ranges=[span(block, offset, size)]))

    def stats(self, device=""):
        return self.GetMemoryStats(device=device).stats

    def pages(self, name, **fields):
        token = ""
        while True:
            page = getattr(self, name)(page_token=token, **fields)
            yield page
            if not (token := page.next_page_token):
                return

    def leases(self, **fields):
        return [lease for page in self.pages("ListLeases", **fields) for lease in page.leases]

    def allocations(self, **fields):
        pages = self.pages("ListAllocations", **fields)
        return [block for page in pages for block in page.allocations]
