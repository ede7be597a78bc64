"""The metrics, rules and dashboard, as a real Prometheus sees them."""

import json
import re
import subprocess
import urllib.parse

from support.namespaces import put_entries, use_cache
from support.paths import GIB, MIB, ROOT
from support.processes import check, fetch, tool, wait_until
from support.wire import out_of_memory

GRAFANA = ROOT / "docker/grafana"


def test_promtool_accepts_the_metrics_and_the_rules(fake):
    daemon = fake("h100,t4", "--metrics=127.0.0.1:0")
    with out_of_memory():
        daemon.api.allocate(daemon.api.lease(device="1"), 100 * GIB)
    check(tool("promtool"), "check", "metrics", stdin_text=(metrics := daemon.http("/metrics")))
    check("promtool", "check", "rules", GRAFANA / "alerts.yaml")
    for name in re.findall(r"gpupool_(?!dra_)\w+", (GRAFANA / "alerts.yaml").read_text()):
        assert f"# TYPE {name} " in metrics


def test_only_a_configured_vault_that_falls_short_is_an_alert(tmp_path):
    states = {"without": (0, 0), "whole": (1, 1), "short": (1, 0)}
    series = [
        {"series": f'gpupool_vault_{metric}{{instance="{instance}"}}', "values": f"{value}+0x5"}
        for instance, values in states.items()
        for metric, value in zip(("configured", "holds_all"), values, strict=True)
    ]
    query = 'count by (instance) (ALERTS{alertname="GpupoolStateNotInVault",alertstate="firing"})'
    firing = [{"labels": '{instance="short"}', "value": 1}]
    checks = [
        {"expr": query, "eval_time": "1m", "exp_samples": []},
        {"expr": query, "eval_time": "4m", "exp_samples": firing},
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    suite = {"rule_files": [str(GRAFANA / "alerts.yaml")], "tests": [case]}
    (tmp_path / "suite").write_text(json.dumps(suite))
    check(tool("promtool"), "test", "rules", tmp_path / "suite")


def test_a_full_cache_sets_off_no_alert_and_is_neither_use_nor_fragmentation(launch, tmp_path):
    daemon = launch("--backend=host", "--host-memory=32MiB", "--metrics=127.0.0.1:0")
    before = daemon.http("/metrics")
    put_entries(daemon.api, "model", 40)
    assert daemon.api.stats().cache_reserved_bytes == 32 * MIB

    def samples(metrics):
        return dict(re.findall(r"^(gpupool_(?!rpc).*) (\S+)$", metrics, re.M))

    series = [
        {"series": name, "values": f"{samples(before).get(name, 0)} {value}+0x30"}
        for name, value in samples(daemon.http("/metrics")).items()
    ]
    panels = json.loads((GRAFANA / "dashboard.json").read_text())["panels"]
    queries = {
        each["title"]: each["targets"][0]["expr"].replace("$instance", ".*") for each in panels
    }
    zero = [{"labels": "{}", "value": 0}]
    checks = [{"expr": "ALERTS", "eval_time": time, "exp_samples": []} for time in ("2m", "20m")]
    checks += [
        {"expr": f"sum({queries[title]})", "eval_time": "20m", "exp_samples": zero}
        for title in ("Device memory in use, without the cache", "Fragmentation")
    ]
    case = {"interval": "1m", "input_series": series, "promql_expr_test": checks}
    suite = {"rule_files": [str(GRAFANA / "alerts.yaml")], "tests": [case]}
    (tmp_path / "suite").write_text(json.dumps(suite))
    check(tool("promtool"), "test", "rules", tmp_path / "suite")


def test_prometheus_answers_every_query_of_the_dashboard(fake, folder, tmp_path):
    daemon = fake("h100,t4", "--metrics=127.0.0.1:0", f"--vault=unix:{folder}/absent")
    lease = daemon.api.lease(device="1")
    greedy = daemon.api.lease(device="0", reserve_bytes=GIB, external=True)
    job = {"job_name": "gpupool", "static_configs": [{"targets": [daemon.http_address]}]}
    config = {
        "global": {"scrape_interval": "200ms", "evaluation_interval": "200ms"},
        "scrape_configs": [job],
        "rule_files": [str(GRAFANA / "alerts.yaml")],
    }
    (tmp_path / "config").write_text(json.dumps(config))
    command = [tool("prometheus"), f"--config.file={tmp_path}/config"]
    command += [f"--storage.tsdb.path={tmp_path}/data", "--web.listen-address=127.0.0.1:0"]
    panels = json.loads((GRAFANA / "dashboard.json").read_text())["panels"]
    queries = [target["expr"] for panel in panels for target in panel["targets"]]

    queries.append('ALERTS{alertname="GpupoolJobOverrun",device="0"}')
    queries.append('ALERTS{alertname="GpupoolStateNotInVault"}')

    def has_answer(query):
        daemon.api.ReportUsage(lease_id=greedy, measured_bytes=2 * GIB)
        with out_of_memory():
            daemon.api.allocate(lease, 100 * GIB)
        if "cache" in query:
            use_cache(daemon.api)
        query = query.replace("$instance", ".*").replace("$__rate_interval", "1m")
        reply = json.loads(fetch(f"{address}/api/v1/query?query={urllib.parse.quote(query)}"))
        return any(series["value"][1] != "NaN" for series in reply["data"]["result"])

    log = tmp_path / "log"
    with log.open("w") as stream, subprocess.Popen(command, stderr=stream) as prometheus:
        try:
            wait_until(lambda: "ready to receive" in log.read_text(), "Prometheus")
            address = re.findall(r"address=(127[\d.]+:[1-9]\d*)", log.read_text())[-1]
            for query in [*queries, 'ALERTS{alertname="GpupoolOutOfMemory",device="1"}']:
                wait_until(lambda query=query: has_answer(query), query)
        finally:
            prometheus.terminate()
