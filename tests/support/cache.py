"""Independent clients of one daemon's cache, through stock gRPC and the direct protocol."""

import random
import struct

from support.direct import Refusal, call_frame, data_frames
from support.paths import MIB
from support.wire import message


def value_of(key, size):
    """A key stands for its content. No byte is zero, so that none passes for cleared memory."""
    seed = random.Random(key).randbytes(min(size, 4099)).replace(b"\0", b"\1")
    return (seed * (size // len(seed) + 1))[:size]


def keys_named(prefix, count):
    return [f"{prefix}-{number}".encode() for number in range(count)]


def cut_values(sizes, data, broken):
    assert len(data) == sum(sizes)
    values, start = [], 0
    for index, size in enumerate(sizes):
        values.append(data[start : start + size] if size and index not in broken else None)
        start += size
    return values


def values_in(replies):
    """From all the messages of a GetValues."""
    replies = list(replies)
    data = b"".join(reply.data for reply in replies)
    return cut_values(replies[0].sizes, data, replies[-1].broken)


class StockCache:
    def __init__(self, api, name_space="models"):
        self.api, self.name_space = api, name_space

    def request(self, keys, sizes=()):
        return {"name_space": self.name_space, "keys": keys, "sizes": sizes}

    def put(self, keys, values):
        data = b"".join(values)
        first = self.request(keys, [len(value) for value in values])
        rest = [{"data": data[at : at + MIB]} for at in range(0, len(data), MIB)]
        return list(self.api.PutValues([first, *rest]).stored)

    def get(self, keys, sizes=()):
        return values_in(self.api.GetValues(**self.request(keys, sizes)))

    def contains(self, keys):
        return list(self.api.FindKeys(name_space=self.name_space, keys=keys).present)

    def delete(self, keys):
        return list(self.api.DeleteKeys(name_space=self.name_space, keys=keys).deleted)

    def fill(self, prefix, count, size):
        """Puts so many values of `value_of`, and gives their keys."""
        keys = keys_named(prefix, count)
        step = min(max(16 * MIB // size, 1), 4096)
        for start in range(0, count, step):
            some = keys[start : start + step]
            assert all(self.put(some, [value_of(key, size) for key in some]))
        return keys

    def held(self, keys, size):
        """Those of a fill's keys that are there, once their values have been compared."""
        values = dict(zip(keys, self.get(keys), strict=True))
        assert all(value in (None, value_of(key, size)) for key, value in values.items())
        return [key for key, value in values.items() if value]


class DirectCache(StockCache):
    def __init__(self, connection, name_space="models"):
        self.connection, self.name_space = connection, name_space

    def put(self, keys, values):
        request = self.request(keys, [len(value) for value in values])
        self.connection.send(call_frame("PutValues", **request) + data_frames(b"".join(values)))
        return list(self.connection.result("PutValues").stored)

    def begin_get(self, keys, sizes=()):
        self.connection.send(call_frame("GetValues", **self.request(keys, sizes)))

    def finish_get(self, keys):
        status, body, data = self.connection.answer()
        if status != "OK":
            raise Refusal(status, body.decode())
        sizes = struct.Struct(f"<{len(keys)}I")
        broken = message("GetValuesResponse").FromString(body).broken
        return cut_values(sizes.unpack_from(data), data[sizes.size :], broken)

    def get(self, keys, sizes=()):
        self.begin_get(keys, sizes)
        return self.finish_get(keys)

    def contains(self, keys):
        return list(self.connection.call("FindKeys", name_space=self.name_space, keys=keys).present)

    def delete(self, keys):
        reply = self.connection.call("DeleteKeys", name_space=self.name_space, keys=keys)
        return list(reply.deleted)
