"""gpupool doctor finds nothing wrong with a healthy GPU."""

import json

import pytest


def test_doctor_maps_and_seals_both_heaps(backend, launch, cuda_settings, folder):
    if backend == "host":
        pytest.skip("it is about a GPU")
    settings = cuda_settings | {"FAKE_CUDA_STATE": folder / "gpus"}
    result = launch("--backend", "cuda", **settings).cli("doctor", "--json", **settings)
    findings = json.loads(result.stdout)["findings"]
    assert [finding for finding in findings if finding["result"] == "failed"] == []
    assert (result.returncode, result.stderr) == (0, "")
    passed = {finding["check"] for finding in findings if finding["result"] == "ok"}
    assert passed >= {"driver", "allocation", "copy", "mapping", "seal", "pinned"}
