"""Compose reads the files, and podman runs each service as compose understood it."""

import json
import re

import installs
import pytest
from containers import resolving_to_loopback, seconds, unprivileged

from support.paths import MIB, ROOT
from support.processes import check, wait_until

# Those that start_service carries out, and those that need an engine.
KEYS = {"image", "entrypoint", "command", "volumes", "read_only", "cap_drop", "security_opt"}
ENGINE_KEYS = {"build", "depends_on", "network_mode", "networks", "ports", "pull_policy"}
ENGINE_KEYS |= {"restart", "stop_grace_period", "healthcheck", "ulimits"}


def read_services(*names):
    compose = installs.from_conda_forge("docker-compose", "docker-compose")
    files = [f"--file={ROOT / 'docker' / name}" for name in names]
    return json.loads(check(compose, *files, "config", "--format=json"))["services"]


@pytest.fixture(scope="module")
def services():
    return read_services("compose.yaml")


def start_service(podman, service, *flags, **settings):
    assert set(service) <= KEYS | ENGINE_KEYS
    words = [*flags, f"--read-only={service['read_only']}"]
    words += [f"--cap-drop={name}" for name in service["cap_drop"]]
    words += [
        f"--security-opt={option.removesuffix(':true')}" for option in service["security_opt"]
    ]
    for volume in service["volumes"]:
        mode = "ro" if volume.get("read_only") else "rw"
        words.append(f"--volume={volume['source']}:{volume['target']}:{mode}")
    if service["entrypoint"]:
        words.append(f"--entrypoint={json.dumps(service['entrypoint'])}")
    return podman.start(*words, service["image"], *service["command"], **settings)


def start_daemon(podman, services):
    service = start_service(podman, services["gpupool"], "--add-host=gpupool:127.0.0.1")
    return service.until_it_says("is ready")


@pytest.fixture
def vault(podman, services):
    return start_service(podman, services["vault"]).until_it_says("is ready")


@pytest.fixture
def daemon(podman, services, vault):
    start_service(podman, services["init"]).output()
    return start_daemon(podman, services)


def as_admin(daemon, server):
    settings = ("GPUPOOL_TLS_CA=/etc/gpupool/ca.crt", "GPUPOOL_TOKEN_FILE=/etc/gpupool/admin.token")
    return json.loads(
        daemon.exec("env", *settings, "gpupool", "devices", "--json", "--server", server)
    )


def test_the_gpu_file_adds_only_the_gpus(services):
    with_gpus = read_services("compose.yaml", "compose.gpu.yaml")
    (device,) = with_gpus["gpupool"].pop("deploy")["resources"]["reservations"]["devices"]
    assert device == {"driver": "nvidia", "count": -1, "capabilities": ["gpu"]}
    assert with_gpus == services


def test_draining_ends_within_the_grace_period(services):
    service = services["gpupool"]
    (drain,) = re.findall(r"--drain-timeout=(\S+)", " ".join(service["command"]))
    assert seconds(drain) + 10 <= seconds(service["stop_grace_period"])


def test_the_daemon_serves_over_tls_and_keeps_its_keys(podman, services, daemon):
    assert daemon.privileges() == unprivileged(7411) and daemon.is_healthy()
    (port,) = services["gpupool"]["ports"]
    for host in ("localhost", "gpupool"):
        assert len(as_admin(daemon, f"{host}:{port['target']}")["devices"]) == 1
    assert "needs a token" in podman.attempt("exec", daemon.name, "gpupool", "leases").stderr

    token = daemon.exec("cat", "/etc/gpupool/admin.token")
    start_service(podman, services["init"]).output()
    assert daemon.exec("cat", "/etc/gpupool/admin.token") == token


def test_a_new_image_of_the_daemon_does_not_replace_the_vault(services):
    assert services["vault"]["image"] not in (
        services[name]["image"] for name in ("init", "gpupool")
    )
    for name in ("gpupool", "vault"):
        assert services[name]["ulimits"]["nofile"] >= 2**19


@pytest.mark.parametrize("signal", ["TERM", "KILL"])
def test_a_new_container_has_the_old_ones_data(podman, services, vault, daemon, signal):
    admin = "export GPUPOOL_TOKEN_FILE=/etc/gpupool/admin.token; seq 4000000"
    assert vault.privileges() == unprivileged(7411)
    daemon.exec("sh", "-ec", f"{admin} | gpupool put - --name data")
    stored_bytes = int(daemon.exec("sh", "-ec", f"{admin} | wc -c"))
    wait_until(lambda: daemon.charged()[1] >= stored_bytes - 4 * MIB, "the charge")
    daemon.signal(signal)
    daemon.wait()
    podman("rm", daemon.name)

    second = start_daemon(podman, services)
    second.exec("bash", "-ec", f"{admin} | cmp - <(gpupool get data -)")
    # The pages are still charged to the cgroup of the container that has gone.
    assert max(vault.charged()[1], second.charged()[1]) < 8 * MIB


def test_a_tenant_added_as_the_docs_say_can_map(podman, services, daemon):
    (script,) = re.findall(r"run --rm -T init '(.*?)'", (ROOT / "docs/deploy.md").read_text(), re.S)
    adder = start_service(podman, services["init"] | {"command": [script]})
    adder.output()
    token = podman("logs", adder.name).strip()
    flags = ("--volume=socket:/run/gpupool:ro", f"--env=GPUPOOL_TOKEN={token}")
    wait_until(lambda: "reloaded" in daemon.log, "the reload")
    podman.start(*flags, "gpupool-example").until_it_says("verified")


def test_prometheus_scrapes_it_and_has_the_alerts(podman, services, daemon, tmp_path):
    # Debian's program stands in for the registry's image, with that image's flags.
    program = installs.from_debian("prometheus", "prometheus")
    stand_in = {
        "image": "base",
        "entrypoint": ["/usr/bin/prometheus"],
        "command": [
            "--config.file=/etc/prometheus/prometheus.yml",
            "--storage.tsdb.path=/prometheus",
        ],
    }
    start_service(
        *(podman, services["prometheus"] | stand_in, f"--volume={program}:/usr/bin/prometheus:ro"),
        resolving_to_loopback("gpupool", tmp_path),
        network=f"container:{daemon.name}",
    ).until_it_says("ready to receive")

    def get(path):
        return json.loads(daemon.http(9090, f"/api/v1/{path}")[1])["data"]

    query = 'query?query=gpupool_device_up{job="gpupool"}'
    (sample,) = wait_until(lambda: get(query)["result"], "a scrape")
    assert sample["value"][1] == "1"
    alerts = re.findall(r"alert: (\w+)", (ROOT / "docker/grafana/alerts.yaml").read_text())
    assert alerts and [rule["name"] for rule in get("rules")["groups"][0]["rules"]] == alerts
