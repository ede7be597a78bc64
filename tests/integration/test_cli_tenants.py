"""gpupool as an admin, a user and an observer, on a server that init and token set up."""

import json
import re
import socket

import pytest

from support.paths import CLI, DAEMON, GIB, MIB
from support.processes import check, run
from support.trust import TrustedApi
from support.wire import message

TENANTS = {"vision": ["--quota", "64MiB"], "speech": [], "watcher": ["--role", "observer"]}


class Pool:
    def __init__(self, launch, folder):
        self.folder = folder
        check(CLI, "init", folder, "--host", "127.0.0.1")
        with (folder / "gpupoold.ini").open("a") as config:
            for name, flags in TENANTS.items():
                config.write(check(CLI, "token", name, *flags, "--output", self.token(name)))
        self.daemon = launch(
            *("--config", folder / "gpupoold.ini", "--listen", "127.0.0.1:0"),
            *("--backend", "host", "--host-memory", GIB),
        )

    def token(self, tenant):
        return self.folder / f"{tenant}.token"

    def api(self, tenant):
        return TrustedApi(self.daemon.address, self.token(tenant).read_text())

    def cli(self, tenant, *words, **settings):
        given = {
            "GPUPOOL_SERVERS": self.daemon.tcp_address,
            "GPUPOOL_TLS_CA": self.folder / "ca.crt",
            "GPUPOOL_TOKEN_FILE": self.token(tenant),
        }
        return run(CLI, *words, **given | settings)

    def output(self, tenant, *words, **settings):
        result = self.cli(tenant, *words, **settings)
        assert result.returncode == 0, result.stderr
        return result.stdout

    def json(self, tenant, *words):
        return json.loads(self.output(tenant, *words, "--json"))


@pytest.fixture
def pool(launch, folder):
    return Pool(launch, folder / "etc")


def test_the_config_works_as_it_is(pool, folder):
    check(DAEMON, "--config", pool.folder / "gpupoold.ini", "--check-config")
    assert "0.0.0.0" not in pool.daemon.log
    assert len(pool.json("admin", "devices")["devices"]) == 1
    check(CLI, "init", folder / "other", "--host", "127.0.0.1")
    result = pool.cli("admin", "devices", "--json", GPUPOOL_TLS_CA=folder / "other/ca.crt")
    assert (result.returncode, json.loads(result.stdout)["errors"][0]["reason"]) == (
        3,
        "TLS_FAILED",
    )
    result = pool.cli("admin", "devices", GPUPOOL_TOKEN_FILE=folder / "other/admin.token")
    assert result.returncode == 1 and "token" in result.stderr


def test_usage_and_quota_show_for_each_role(pool):
    for tenant, size in (("vision", 16 * MIB), ("speech", 100 * MIB)):
        api = pool.api(tenant)
        api.allocate(api.lease(labels={"job": f"{tenant}-job"}), size)

    (device,) = pool.json("watcher", "stats")["devices"]
    usage = {t["tenant"]: (t["used_bytes"], t["quota_bytes"]) for t in device["tenants"]}
    assert (usage["vision"], usage["speech"]) == ((16 * MIB, 64 * MIB), (100 * MIB, None))
    assert set(device["tenants"][0]) == set(message("TenantStats").DESCRIPTOR.fields_by_name)
    assert pool.json("vision", "stats")["devices"][0]["allowance_bytes"] == 48 * MIB
    for tenant in ("admin", "vision", "watcher"):
        assert re.search(r"16MiB +64MiB +1 +0 +0B +vision", pool.output(tenant, "stats"))
        assert "16MiB  tenant vision, quota 64MiB" in pool.output(tenant, "top")

    assert re.search(r"speech +job=speech-job", pool.output("admin", "leases"))
    for command in ("stats", "top", "leases", "allocations", "events", "names", "map"):
        assert "speech" not in pool.output("vision", command)
    assert "Other tenants hold 100MiB" in pool.output("vision", "map")
    for words in (["leases"], ["names"], ["rm", "x"], ["run", "--reserve=1", "true"]):
        result = pool.cli("watcher", *words)
        assert (result.returncode, result.stdout) == (1, "") and "observer" in result.stderr

    for tenant, flags in (("vision", []), ("admin", ["--tenant", "vision"])):
        result = pool.cli(tenant, "fit", "50MiB", *flags)
        assert result.returncode == 1 and "the quota leaves at most 48MiB" in result.stderr


def test_each_tenant_has_its_own_names(pool):
    for tenant in ("vision", "admin"):
        pool.output(tenant, "put", "-", "--name", "w", stdin_text=tenant)
    assert [pool.output(t, "get", "w", "-") for t in ("vision", "admin")] == ["vision", "admin"]
    for flags in ([], ["--tenant", "vision"]):
        result = pool.cli("speech", "rm", "w", *flags)
        assert result.returncode == 1 and "has one" not in result.stderr

    pool.output("speech", "put", "-", "--name", "w", stdin_text="")
    pool.output("speech", "rm", "w")
    pool.output("admin", "rm", "w")
    assert "the tenant vision has one" in pool.cli("admin", "rm", "w").stderr
    pool.output("admin", "rm", "w", "--tenant", "vision")
    assert pool.json("admin", "names")["names"] == []


def test_revoke_says_what_is_still_mapped(pool, host):
    api = pool.api("vision")
    idle, lease = api.lease(), api.lease(labels={"job": "stubborn"})
    block = api.allocate(lease, 4 * MIB, mappable=True)
    child = api.lease(parent_lease_id=idle)
    assert re.search(rf"{child} .* parent={idle} +vision", pool.output("vision", "leases"))
    ticket = api.CreateMapTicket(lease_id=lease, allocation_id=block.id).ticket
    with socket.socket(socket.AF_UNIX, socket.SOCK_SEQPACKET) as mapper:
        mapper.connect(f"{pool.daemon.folder}/sock.map")
        mapper.send(message("MapRequest")(version=1, ticket=ticket).SerializeToString())
        assert message("MapResponse").FromString(mapper.recv(4096)).reason == ""

        assert "admin" in pool.cli("vision", "revoke", lease).stderr
        both = ["--server", host.address, "--server", pool.daemon.address]
        lines = pool.output("admin", "revoke", lease, *both).splitlines()
        assert lines[0] == f"lease {lease} revoked; it held 4MiB"
        assert lines[3].split() == [str(block.id), "4MiB", str(lease), "job=stubborn"]

        row = pool.output("admin", "allocations").splitlines()[1]
        assert "orphaned" in row and row.endswith(f"(mapped by lease {lease} job=stubborn)")
        (item,) = pool.json("admin", "allocations")["allocations"]
        assert item["orphaned"] and item["mappings"][0]["labels"] == {"job": "stubborn"}
        assert "orphaned 4MiB" in pool.output("watcher", "top")

    (item,) = pool.json("admin", "revoke", idle)["revocations"]
    fields = message("RevokeLeaseResponse").DESCRIPTOR.fields_by_name
    assert set(item) == {"server", "lease_id", *fields}
    assert "vision  job=stubborn" in pool.output("admin", "events")
    again = pool.cli("admin", "revoke", idle)
    assert again.returncode == 1 and "there is no lease" in again.stderr
