"""gpupool run picks only GPUs that its caller may see."""

import subprocess

import pytest

from support.paths import CLI
from support.processes import environment, fake_driver

SHOW = ["sh", "-c", 'echo "$CUDA_VISIBLE_DEVICES"']
MACHINE = "h100,t4,a100,mig"


@pytest.fixture
def daemon(fake):
    return fake(MACHINE)


def uuids_of(daemon):
    return {model: daemon.api.stats(str(i)).uuid for i, model in enumerate(MACHINE.split(","))}


def run_seeing(daemon, visible, *words, has_driver=True, **settings):
    driver = fake_driver(MACHINE) if has_driver else {}
    return daemon.cli("run", *words, **driver | {"CUDA_VISIBLE_DEVICES": visible} | settings)


def has_real_driver():
    return "libcuda.so.1" in subprocess.getoutput("PATH=$PATH:/sbin ldconfig -p")


def test_the_job_gets_the_tightest_of_the_visible_gpus(daemon):
    uuid = uuids_of(daemon)
    for visible, flags, expected in [
        (uuid["h100"], [], ["h100"]),
        (uuid["a100"][:12], [], ["a100"]),
        (uuid["mig"], [], ["mig"]),
        ("0", [], ["h100"]),
        ("0", ["--remote"], ["h100"]),
        (" 0 , 1 ", [], ["t4"]),
        ("0,-1,1", [], ["h100"]),
        (f"0,{uuid['t4']}", ["--count=2"], ["t4", "h100"]),
        ("0,1", ["--bf16"], ["h100"]),
    ]:
        result = run_seeing(daemon, visible, "--reserve=1GiB", *flags, *SHOW)
        assert result.stdout.split() == [",".join(uuid[x] for x in expected)], (visible, result)
    assert daemon.api.leases() == []


def test_an_index_is_the_callers_and_not_the_daemons(fake):
    daemon = fake(MACHINE, CUDA_VISIBLE_DEVICES="1,0")
    result = run_seeing(daemon, "0", "--reserve=1GiB", *SHOW)
    assert result.stdout.strip() == daemon.api.stats("1").uuid and "H100" in result.stderr


def test_without_a_suitable_visible_gpu_the_refusal_names_the_variable(daemon):
    for visible, flags, reason in [
        ("", [], "hides every GPU"),
        ("-1", [], "hides every GPU"),
        ("9,0", [], "hides every GPU"),
        ("NoDevFiles", [], "hides every GPU"),
        ("0", ["--device=1"], "hides every GPU"),
        ("1", ["--fp8"], "hides every GPU"),
        ("0", ["--count=2"], "1 of the visible devices could hold it"),
        ("1", ["--reserve=20GiB"], "0 of the visible devices could hold it"),
    ]:
        result = run_seeing(daemon, visible, "--reserve=1GiB", "--wait=1h", *flags, *SHOW)
        assert (result.returncode, result.stdout) == (1, ""), visible
        assert f'CUDA_VISIBLE_DEVICES="{visible}"' in result.stderr and reason in result.stderr
    assert [daemon.api.stats(index).leases_granted for index in "0123"] == [0] * 4


def test_a_run_waits_for_its_own_gpu_though_another_has_room(daemon):
    rival = daemon.api.lease(device="1", reserve_bytes=10 << 30)
    command = [CLI, "run", "--server", daemon.address, "--reserve=10GiB", "--wait=1h", *SHOW]
    settings = environment(**fake_driver(MACHINE, CUDA_VISIBLE_DEVICES="1"))
    pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    with subprocess.Popen(command, env=settings, **pipes) as process:
        try:
            assert 'CUDA_VISIBLE_DEVICES="1": the most room is' in process.stderr.readline()
            daemon.api.ReleaseLease(lease_id=rival)
            assert process.communicate()[0].strip() == uuids_of(daemon)["t4"]
        finally:
            process.kill()


def test_a_nested_run_stays_on_the_outer_runs_gpu(daemon):
    inner = [CLI, "run", "--reserve=1GiB", *SHOW]
    result = run_seeing(daemon, "0,1,2,3", "--reserve=1GiB", "--fp8", *inner)
    assert result.stdout.strip() == uuids_of(daemon)["h100"]


def test_a_driver_that_fails_hides_everything(daemon):
    result = run_seeing(daemon, "0", "--reserve=1", *SHOW, FAKE_CUDA_FAULTS="cuInit:1:803")
    assert result.returncode == 1 and "cannot tell which GPUs that is: cuInit" in result.stderr


@pytest.mark.skipif(has_real_driver(), reason="this machine has a CUDA driver")
def test_without_a_driver_uuids_count_and_indexes_are_refused(daemon):
    uuid = uuids_of(daemon)
    for visible, expected in [(f" {uuid['h100'][:12]} ,0", "h100"), (uuid["mig"], "mig")]:
        result = run_seeing(daemon, visible, "--reserve=1", *SHOW, has_driver=False)
        assert result.stdout.strip() == uuid[expected]
    result = run_seeing(daemon, "0", "--reserve=1", *SHOW, has_driver=False)
    assert result.returncode == 1 and "no CUDA driver" in result.stderr


def test_the_host_device_is_no_gpu_and_is_never_hidden(host):
    assert host.cli("run", "--reserve=1", "true", CUDA_VISIBLE_DEVICES="").returncode == 0
