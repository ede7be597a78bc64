"""Holds many short leases beside bulk copies, then kills their clients and times the clean-up."""

import contextlib
import sys
import time

from support import soak
from support.paths import GIB, MIB
from support.processes import wait_until
from support.wire import span

CLIENTS = 4


def main() -> int:
    parser = soak.parser(__doc__)
    parser.add_argument("--seconds", type=float, default=300)
    parser.add_argument("--leases", type=int, default=10_000)
    parser.add_argument("--ttl", type=int, default=3, help="in seconds")
    parser.add_argument("--untimed", action="store_true", help="let the clean-up take any time")
    options = parser.parse_args()
    each = options.leases // CLIENTS
    total = each * CLIENTS

    with (
        soak.serving("--backend=host", "--host-memory=1GiB") as daemon,
        contextlib.ExitStack() as stack,
    ):
        api = daemon.api
        settings = {"GPUPOOL_SERVERS": daemon.address, "GPUPOOL_TTL": f"{options.ttl}s"}
        clients = {}
        for number in range(CLIENTS):
            output = daemon.folder / f"client-{number}"
            clients[output] = soak.start_client(
                "holder", output, SOAK_LEASES=each, SOAK_SEED=options.seed + number, **settings
            )
            stack.enter_context(clients[output])
            stack.callback(clients[output].kill)

        def count_allocations() -> int:
            for output, client in clients.items():
                assert client.poll() is None, output.read_text()
            stats = api.stats()
            assert stats.leases_expired == stats.num_frees == 0, stats
            return int(stats.num_allocs)

        wait_until(lambda: count_allocations() == total, "the leases", timeout=600)
        end = time.monotonic() + options.seconds
        while time.monotonic() < end or api.stats().device_to_host_transfers < CLIENTS:
            assert count_allocations() == api.stats().live_leases == total
            time.sleep(0.1)

        killed_at = time.monotonic()
        for client in clients.values():
            client.kill()
        wait_until(lambda: soak.is_empty(api.stats()), "the memory")
        # Only an allocation of the whole device shows that all of it is back.
        whole = api.allocate(api.lease(), GIB)
        took = time.monotonic() - killed_at

        for piece in api.Read(ranges=[span(whole, 0, 256 * MIB)]):
            assert piece.data == bytes(len(piece.data))
        api.ReleaseLease(lease_id=whole.lease_ids[0])
        soak.check_empty(api)
        stats = api.stats()
        assert (stats.leases_expired, stats.num_frees) == (total, total + 1), stats

    copied = (stats.total_transferred_bytes - 256 * MIB) / GIB
    print(
        f"leases: {total:,} with a TTL of {options.ttl} s were held for {options.seconds:g} s "
        f"beside {copied:.1f} GiB of copies, and none expired\n"
        f"all memory was back {took:.2f} s after the kill; the target is {options.ttl + 1} s"
    )
    return int(took > options.ttl + 1 and not options.untimed)


if __name__ == "__main__":
    sys.exit(main())
