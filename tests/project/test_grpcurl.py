"""The protos and reflection, as other people's tools see them."""

import json

from support.paths import ROOT
from support.processes import check, run, tool
from support.wire import FILES


def test_the_protos_pass_buf_lint():
    check(tool("buf"), "lint", ROOT / "proto")


def test_grpcurl_needs_no_proto_files(host):
    grpcurl = [tool("grpcurl"), "-plaintext", f"unix://{host.folder}/sock"]
    services = check(*grpcurl, "list").split()
    assert services == sorted(f"{f.package}.{s.name}" for f in FILES for s in f.service)
    for service in services:
        assert f"service {service.split('.')[-1]}" in check(*grpcurl, "describe", service)
    assert "All or none" in check(*grpcurl, "describe", "gpupool.v1.MemoryService.Allocate")

    reply = json.loads(check(*grpcurl, "gpupool.v1.DeviceService/GetMemoryStats"))
    assert reply["stats"]["deviceTotalBytes"] == str(2**30)
    failure = run(
        *grpcurl[:2], "-d", '{"device": "9"}', grpcurl[2], "gpupool.v1.LeaseService/ListLeases"
    )
    assert '"reason": "NOT_FOUND"' in failure.stderr
