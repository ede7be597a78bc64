"""Many daemons, a client that a test steers call by call, and a network of the test's own."""

import collections
import contextlib
import subprocess
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from support.paths import BUILD
from support.processes import Daemon, environment, run, tool, wait_until

Reply = collections.namedtuple("Reply", "status message rows")


@contextlib.contextmanager
def fleet(folder, count, *flags):
    """Daemons on the host backend, each with a loopback port."""
    flags = ("--backend", "host", "--listen", "127.0.0.1:0", *flags)
    daemons = [Daemon(Path(tempfile.mkdtemp(dir=folder)), flags, {}) for _ in range(count)]
    with ThreadPoolExecutor(8) as pool:
        try:
            yield list(pool.map(Daemon.start, daemons))
        finally:
            list(pool.map(Daemon.stop, daemons))


class Puppet:
    """The library in a process of its own: tests/programs/puppet.c."""

    def __init__(self, prefix=(), **settings):
        self.process = subprocess.Popen(
            [*prefix, BUILD / "tests/scenarios", "puppet"],
            env=environment(**settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def __enter__(self):
        return self

    def __exit__(self, *_):
        with self.process:
            try:
                errors = self.process.communicate(timeout=60)[1]
            finally:
                self.process.kill()
        # The library never prints.
        assert (errors, self.process.returncode) == ("", 0)

    def ask(self, verb, **arguments):
        words = (f"{key}={value}" for key, value in arguments.items())
        print(verb, *words, sep="\t", file=self.process.stdin, flush=True)
        rows = []
        for line in self.process.stdout:
            fields = line.rstrip("\n").split("\t")
            if fields[0] == ".":
                return Reply(*fields[1:], rows)
            rows.append(fields)
        raise AssertionError(self.process.stderr.read())

    def do(self, verb, **arguments):
        """The rows of a call that must succeed."""
        reply = self.ask(verb, **arguments)
        assert reply.status == "OK", reply.message
        return reply.rows

    def fails(self, status, words, verb, **arguments):
        reply = self.ask(verb, **arguments)
        assert reply.status == status and words in reply.message, reply
        return reply.message

    def statuses(self, verb="servers", **arguments):
        return {row[0]: row[1] for row in self.do(verb, **arguments)}

    def ordinals(self):
        return {row[0]: [int(word) for word in row[4].split()] for row in self.do("servers")}


def outlive_ttl(api):
    """Returns once the daemon has expired a lease of 1 s that began now."""
    lease = api.AcquireLease(ttl={"seconds": 1}).lease
    wait_until(lambda: lease.id not in [other.id for other in api.leases()], "a TTL to pass")


class Network:
    """Namespaces in which names come from `hosts` alone, and no packet can leave."""

    # Not loopback, though it is on the same interface.
    FAR_ADDRESS = "10.0.0.1"

    def __init__(self, folder):
        self.folder, self.hosts = folder, folder / "hosts"
        self.stack = contextlib.ExitStack()
        if run(tool("unshare"), "-rmn", tool("ip"), "link", "set", "lo", "up").returncode:
            pytest.skip("this user cannot make namespaces")
        self.holder = subprocess.Popen(
            ["unshare", "-rmn", "sh", "-c", "echo; exec cat"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
        )
        self.stack.enter_context(self.holder).stdout.readline()
        self.prefix = f"nsenter -t {self.holder.pid} -U -m -n --preserve-credentials".split()

    def __enter__(self):
        self.do("ip", "link", "set", "lo", "up")
        self.do("ip", "address", "add", self.FAR_ADDRESS, "dev", "lo")
        for name, text in {"hosts": "", "nsswitch.conf": "hosts: files\n"}.items():
            (self.folder / name).write_text(text)
            self.do("mount", "--bind", self.folder / name, f"/etc/{name}")
        return self

    def __exit__(self, *failure):
        return self.stack.__exit__(*failure)

    def do(self, *command):
        result = run(*self.prefix, *command, RESOLV_MULTI="on")
        assert result.returncode == 0, result.stderr
        return result.stdout

    def name(self, name, *addresses):
        self.hosts.write_text("".join(f"{address} {name}\n" for address in addresses))

    def launch(self, *flags, **settings):
        daemon = Daemon(Path(tempfile.mkdtemp(dir=self.folder)), flags, settings)
        daemon.command = self.prefix + daemon.command
        self.stack.callback(daemon.stop)
        return daemon.start()

    def puppet(self, **settings):
        return self.stack.enter_context(Puppet(self.prefix, RESOLV_MULTI="on", **settings))
