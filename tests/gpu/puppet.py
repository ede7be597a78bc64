"""A process on the fake driver that a test steers call by call, and can kill at any point."""

import ctypes
import mmap
import os
import pickle
import re
import socket
import struct
import subprocess
import sys
import tempfile
from ctypes import byref, c_int, c_uint64

READ, READ_WRITE = 1, 3
MESSAGE_BYTES = 150_000


class Fd(int):
    """An argument or a result that travels as a descriptor."""


def send(link, name, values):
    fds = [value for value in values if isinstance(value, Fd)]
    plain = [... if isinstance(value, Fd) else value for value in values]
    socket.send_fds(link, [pickle.dumps((name, plain))], fds)


def receive(link):
    data, fds, _, _ = socket.recv_fds(link, MESSAGE_BYTES, 4)
    if not data:
        raise EOFError
    name, values = pickle.loads(data)
    return name, [Fd(fds.pop(0)) if value is ... else value for value in values]


class CudaError(Exception):
    pass


class Driver:
    """What runs inside the puppet."""

    def __init__(self):
        self.library = ctypes.CDLL("libcuda.so.1")
        self.kept = []
        self.must("cuInit", 0)
        self.context = self.retain(0)
        self.must("cuCtxSetCurrent", self.context)

    def code(self, name, *arguments):
        wide = [c_uint64(value) if isinstance(value, int) else value for value in arguments]
        return getattr(self.library, name)(*wide)

    def must(self, name, *arguments):
        if code := self.code(name, *arguments):
            raise CudaError(code)

    def get(self, name, *arguments):
        """For calls whose first argument is the output."""
        out = c_uint64()
        self.must(name, byref(out), *arguments)
        return out.value

    def retain(self, ordinal):
        return self.get("cuDevicePrimaryCtxRetain", ordinal)

    def uuid(self, name):
        out = ctypes.create_string_buffer(16)
        self.must(name, out, 0)
        return out.raw

    def free_bytes(self):
        return self.get("cuMemGetInfo_v2", byref(c_uint64()))

    def create(self, size, types=1, ordinal=0):
        return self.get("cuMemCreate", size, struct.pack("4i16x", 1, types, 1, ordinal), 0)

    def properties(self, handle):
        """The handle's types and its ordinal."""
        out = (c_int * 8)()
        self.must("cuMemGetAllocationPropertiesFromHandle", out, handle)
        return out[1], out[3]

    def export(self, handle):
        return Fd(self.get("cuMemExportToShareableHandle", handle, 1, 0))

    def export_is_inheritable(self, handle):
        return os.get_inheritable(self.export(handle))

    def take(self, fd):
        return self.get("cuMemImportFromShareableHandle", fd, 1)

    def allow(self, address, size, access, ordinal=0):
        self.must("cuMemSetAccess", address, size, struct.pack("3i", 1, ordinal, access), 1)

    def map(self, handle, size, access=READ_WRITE, ordinal=0):
        address = self.get("cuMemAddressReserve", size, 0, 0, 0)
        self.must("cuMemMap", address, size, 0, handle, 0)
        self.allow(address, size, access, ordinal)
        return address

    def write(self, address, data):
        self.must("cuMemcpyHtoD_v2", address, data, len(data))
        self.must("cuCtxSynchronize")

    def read(self, address, size):
        out = ctypes.create_string_buffer(size)
        self.must("cuMemcpyDtoH_v2", out, address, size)
        return out.raw

    def map_file(self, fd, size, is_writable=True):
        self.kept.append(mapping := mmap.mmap(fd, size))
        address = ctypes.addressof(ctypes.c_char.from_buffer(mapping))
        if not is_writable:
            ctypes.CDLL(None).mprotect(c_uint64(address), c_uint64(size), mmap.PROT_READ)
        return address

    def touch(self, address, size):
        return ctypes.string_at(address, size)

    def resident_bytes(self):
        with open("/proc/self/statm") as file:
            return int(file.read().split()[1]) * mmap.PAGESIZE


def serve(link):
    driver = Driver()
    while True:
        try:
            name, arguments = receive(link)
        except EOFError:
            return
        try:
            outcome, result = "result", getattr(driver, name)(*arguments)
        except CudaError as error:
            outcome, result = "error", error.args[0]
        # Before the reply, so that the test knows who holds what.
        for fd in (value for value in arguments if isinstance(value, Fd)):
            os.close(fd)
        send(link, outcome, [result])
        if isinstance(result, Fd):
            os.close(result)


def sanitizer_settings(library):
    """Python can load a sanitized library only if the sanitizer came first."""
    needed = subprocess.run(["ldd", library], capture_output=True, text=True, check=True).stdout
    found = re.search(r"=> (\S*libasan\S*)", needed)
    return {"LD_PRELOAD": found[1], "ASAN_OPTIONS": "detect_leaks=0:handle_segv=0"} if found else {}


class Puppet:
    """Has the methods of Driver, and runs them in a process of its own."""

    def __init__(self, environment, prefix=()):
        self.link, theirs = socket.socketpair(type=socket.SOCK_SEQPACKET)
        self.link.settimeout(60)
        self.errors = tempfile.TemporaryFile("w+")  # noqa: SIM115
        with theirs:
            self.process = subprocess.Popen(
                [*prefix, sys.executable, "-S", __file__],
                stdin=theirs,
                stderr=self.errors,
                env=environment,
            )

    def __getattr__(self, name):
        def call(*arguments):
            send(self.link, name, arguments)
            outcome, (result,) = receive(self.link)
            if outcome == "error":
                raise CudaError(result)
            if isinstance(result, Fd):
                self.code("cuInit", 0)  # Once this is answered, the puppet has closed its copy.
            return result

        return call

    def kill(self):
        self.process.kill()
        self.process.wait()

    def finish(self):
        """Lets it exit, and gives all that it printed."""
        self.link.close()
        self.process.wait(60)
        self.errors.seek(0)
        return self.errors.read()


if __name__ == "__main__":
    serve(socket.socket(fileno=0))
