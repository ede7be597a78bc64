"""The chart as a release in a test's cluster, with what a kubelet would report of its pods."""

import base64
import json

import installs

from support.paths import ROOT
from support.processes import run, wait_until

CHART = ROOT / "docker/helm/gpupool"
STRICT = ("--validate=strict", "--warnings-as-errors")
RUNTIME_CLASS = {"apiVersion": "node.k8s.io/v1", "kind": "RuntimeClass"}
RUNTIME_CLASS |= {"metadata": {"name": "nvidia"}, "handler": "nvidia"}
# Ready for so long that minReadySeconds has passed.
READY = {"type": "Ready", "status": "True", "lastTransitionTime": "2020-01-01T00:00:00Z"}


def helm_without_a_cluster(*words, values=None):
    program = installs.from_conda_forge("kubernetes-helm", "helm")
    flags = ("--kubeconfig=/dev/null", "--namespace=gpupool", "--values=-")
    return run(program, *words, *flags, stdin_text=json.dumps(values or {}))


def render(values):
    result = helm_without_a_cluster("template", "gpupool", CHART, values=values)
    assert result.returncode == 0, result.stderr
    return result.stdout


def name_of(each):
    return each["metadata"]["name"]


class Release:
    def __init__(self, kubectl):
        self.kubectl = kubectl

    def attempt(self, verb, values=None, *flags):
        words = (verb, "gpupool", CHART, "--namespace=gpupool", "--values=-", *flags)
        return run(*self.kubectl.helm_words(), *words, stdin_text=json.dumps(values or {}))

    def install(self, values=None, *flags):
        result = self.attempt("install", values, *flags)
        assert result.returncode == 0, result.stderr

    def upgrade(self, values=None, *flags):
        result = self.attempt("upgrade", values, "--reset-values", *flags)
        assert result.returncode == 0, result.stderr

    def uninstall(self):
        self.kubectl.helm("uninstall", "gpupool", "--namespace=gpupool", "--ignore-not-found")
        wait_until(lambda: not self.act_as_kubelets(), "the pods to go")

    def secret(self, name):
        data = self.kubectl.get("secret", name)["data"]
        return {key: base64.b64decode(value).decode() for key, value in data.items()}

    def pods(self, program):
        """Those that the scheduler has placed, by their nodes."""
        return {
            pod["spec"]["nodeName"]: pod
            for pod in self.kubectl.list("pods")
            if name_of(pod).rpartition("-")[0] == program and "nodeName" in pod["spec"]
        }

    def pod(self, program, node="node-1"):
        return wait_until(lambda: self.pods(program).get(node), f"the pod of {program}")

    def act_as_kubelets(self):
        """Ends the pods that are to end, and calls the others ready. Returns all, as they were."""
        pods = self.kubectl.list("pods")
        for pod in pods:
            this = ("pod", name_of(pod), "--namespace=gpupool")
            if "deletionTimestamp" in pod["metadata"]:
                self.kubectl("delete", *this, "--force", "--grace-period=0", "--ignore-not-found")
            elif "nodeName" in pod["spec"] and pod["status"]["phase"] == "Pending":
                status = json.dumps({"status": {"phase": "Running", "conditions": [READY]}})
                self.kubectl.attempt("patch", *this, "--subresource=status", f"--patch={status}")
        return pods

    def has_rolled_out(self):
        def is_done(each):
            status = each["status"]
            wanted = status["desiredNumberScheduled"]
            is_rolling = each["spec"]["updateStrategy"]["type"] == "RollingUpdate"
            return (
                status.get("observedGeneration") == each["metadata"]["generation"]
                and status.get("numberAvailable") == wanted
                and (not is_rolling or status.get("updatedNumberScheduled") == wanted)
                and not status["numberMisscheduled"]
            )

        return all(map(is_done, self.kubectl.list("daemonsets")))

    def roll_out(self):
        """Returns the pods as they were at each step."""
        steps = []
        wait_until(
            lambda: steps.append(self.act_as_kubelets()) or self.has_rolled_out(), timeout=180
        )
        return steps
