"""Server reflection, in both its versions."""

import contextlib

import grpc
import pytest
from google.protobuf import descriptor_pb2, descriptor_pool

from support.wire import METHODS, message, path_of, refused


@pytest.fixture(params=["v1", "v1alpha"])
def ask(host, request):
    package = f"grpc.reflection.{request.param}"
    call = host.api.channel.stream_stream(
        f"/{package}.ServerReflection/ServerReflectionInfo",
        lambda fields: message(f"{package}.ServerReflectionRequest")(**fields).SerializeToString(),
        message(f"{package}.ServerReflectionResponse").FromString,
    )
    return lambda *requests: list(call(iter(requests), timeout=60))


def test_every_listed_rpc_is_served(ask, host):
    (reply,) = ask({"list_services": ""})
    services = {service.name for service in reply.list_services_response.service}
    assert services >= {method.containing_service.full_name for method in METHODS.values()}
    for method in METHODS.values():
        call = host.api.channel.stream_stream(path_of(method))(iter([]), timeout=60)
        with contextlib.suppress(grpc.RpcError):
            list(call)
        assert call.code().name in ("OK", "INVALID_ARGUMENT"), method.name


@pytest.mark.parametrize(
    "symbol",
    [
        "gpupool.v1.LeaseService",
        "gpupool.v1.MemoryService.Write",
        "gpupool.v1.Lease.LabelsEntry",
        "gpupool.v1.Range.offset",
        "gpupool.v1.DeviceKind",
        "gpupool.v1.FreeResponse",
        "google.rpc.ErrorInfo",
    ],
)
def test_a_symbol_comes_with_all_that_it_imports(ask, symbol):
    (reply,) = ask({"file_containing_symbol": symbol})
    pool = descriptor_pool.DescriptorPool()
    for packed in reversed(reply.file_descriptor_response.file_descriptor_proto):
        pool.Add(file := descriptor_pb2.FileDescriptorProto.FromString(packed))
    assert pool.FindFileContainingSymbol(".".join(symbol.split(".")[:3])).name == file.name


def test_what_is_missing_does_not_end_the_stream(ask):
    *misses, hit = ask(
        {"file_containing_symbol": "gpupool.v1.Range.none"},
        {"file_containing_symbol": "gpupool.v1.Lea"},
        {"file_by_filename": "none.proto"},
        {},
        {"file_by_filename": "gpupool/v1/memory.proto"},
    )
    assert [miss.error_response.error_code for miss in misses] == [5] * 4
    assert hit.file_descriptor_response.file_descriptor_proto


def test_a_request_too_long_to_echo_is_refused(ask):
    with refused("INVALID_ARGUMENT", "reflection request"):
        ask({"host": "x" * 3_000_000, "list_services": ""})


def test_a_known_type_has_an_empty_list_of_extension_numbers(ask):
    for name in "gpupool.v1.Range", "gpupool.v1.Lease.LabelsEntry", "google.protobuf.Duration":
        (reply,) = ask({"all_extension_numbers_of_type": name})
        assert reply.all_extension_numbers_response.base_type_name == name
        assert not reply.all_extension_numbers_response.extension_number
    for name in "None", "Range.", "Range.offset", "LeaseService", "DeviceKind":
        (reply,) = ask({"all_extension_numbers_of_type": f"gpupool.v1.{name}"})
        assert reply.error_response.error_code == 5
