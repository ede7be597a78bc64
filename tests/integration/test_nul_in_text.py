"""A NUL in text, where C would see the text's end."""

import pytest
from google.protobuf.descriptor import FieldDescriptor

from support.wire import METHODS, message, path_of, refused


def text_fields(kind):
    """Each way down from a message to a text field."""
    for field in kind.fields:
        if field.type == FieldDescriptor.TYPE_STRING:
            yield [field]
        elif field.message_type:
            yield from ([field, *rest] for rest in text_fields(field.message_type))


def varint(number):
    return bytes([number]) if number < 128 else bytes([number % 128 + 128]) + varint(number // 128)


def packed(fields, value):
    for field in reversed(fields):
        value = varint(field.number << 3 | 2) + varint(len(value)) + value
    return value


@pytest.mark.parametrize("text", [b"v\0two", b"\0"])
def test_every_text_field_of_every_rpc_refuses_a_nul(host, text):
    tried = set()
    for method in METHODS.values():
        call = host.api.channel.stream_stream(path_of(method))
        for fields in text_fields(method.input_type):
            with refused("INVALID_ARGUMENT", f".{fields[-1].name} must not contain a NUL"):
                next(call(iter([packed(fields, text)]), timeout=60))
            tried.add(".".join([method.name, *(field.name for field in fields)]))
    assert tried >= {"OpenName.name", "AcquireLease.labels.key", "Allocate.specs.label"}


def test_zeros_in_bytes_and_unknown_fields_pass(host):
    api = host.api
    request = message("AcquireLeaseRequest")(labels={"job": "a"}).SerializeToString()
    unknown = varint(999 << 3 | 2) + b"\3a\0b"
    block = api.allocate(api.stub("AcquireLease")(request + unknown).lease.id, 3)
    api.write(block, b"a\0b")
    assert api.read(block) == b"a\0b"
