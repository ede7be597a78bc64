"""Workers that are processes of their own, without the seconds that importing PyTorch takes.

Each is forked from a parent that has only imported the libraries. Two parents differ in all that
two unrelated processes do, such as the order of their sets.
"""

import contextlib
import json
import os
import pkgutil
import signal
import subprocess
import sys
import tempfile
import traceback

from support.paths import ROOT
from support.processes import environment
from support.python import package_settings

PATIENCE_SECONDS = 300
QUIET = {
    "HF_HUB_DISABLE_TELEMETRY": 1,
    "HF_HUB_DISABLE_PROGRESS_BARS": 1,
    "TRANSFORMERS_VERBOSITY": "error",
    # How a sum is split among threads decides its last bits.
    "OMP_NUM_THREADS": 1,
}


class WorkerError(Exception):
    def __init__(self, kind, message, trace=""):
        super().__init__(f"{kind}: {message}\n{trace}")
        self.kind, self.message = kind, message


class Workers(contextlib.AbstractContextManager):
    def __init__(self, hash_seed, stderr=None, **settings):
        settings = QUIET | package_settings() | {"PYTHONHASHSEED": hash_seed} | settings
        settings["PYTHONPATH"] += f"{os.pathsep}{ROOT / 'tests'}"
        self._parent = subprocess.Popen(
            [sys.executable, "-m", __name__],
            env=environment(**settings),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=stderr,
            text=True,
        )

    def __exit__(self, *exception):
        self._parent.communicate()

    def call(self, function, *arguments, **options):
        """Runs "module:function" in a new process. Arguments and result travel as JSON."""
        print(json.dumps([function, arguments, options], default=str), file=self._parent.stdin)
        self._parent.stdin.flush()
        outcome = json.loads(self._parent.stdout.readline())
        if "error" in outcome:
            raise WorkerError(*outcome["error"])
        return outcome["result"]


def _work(request, answer):
    signal.alarm(PATIENCE_SECONDS)
    os.dup2(sys.stderr.fileno(), sys.stdout.fileno())
    function, arguments, options = json.loads(request)
    try:
        outcome = {"result": pkgutil.resolve_name(function)(*arguments, **options)}
    except Exception as error:
        outcome = {"error": [type(error).__name__, str(error), traceback.format_exc()]}
    json.dump(outcome, answer)
    answer.flush()


def _serve():
    import support.models  # noqa: F401

    for request in sys.stdin:
        with tempfile.TemporaryFile("w+") as answer:
            if (child := os.fork()) == 0:
                try:
                    _work(request, answer)
                finally:
                    os._exit(0)
            status = os.waitstatus_to_exitcode(os.waitpid(child, 0)[1])
            answer.seek(0)
            text = answer.read()
        crash = json.dumps({"error": ["Crash", f"exit status {status}"]})
        print(text if status == 0 and text else crash, flush=True)


if __name__ == "__main__":
    _serve()
