"""A record of a run that survives pytest's crash, and from which another pytest carries on."""

import json
from pathlib import Path


class Journal:
    """A plug-in of pytest. Each line is a test's id, what happened to it, and any text."""

    def __init__(self, path: Path):
        self.path = path
        path.touch()

    def write(self, test, event, text=""):
        with self.path.open("a") as file:
            print(json.dumps([test, event, text]), file=file)

    def read(self):
        return [json.loads(line) for line in self.path.read_text().split("\n")[:-1]]

    def tests(self, event):
        return list(dict.fromkeys(test for test, found, _ in self.read() if found == event))

    def waiting(self):
        started = set(self.tests("started"))
        return [test for test in self.tests("collected") if test not in started]

    def under_way(self):
        return set(self.tests("started")) - set(self.tests("finished"))

    def note_trouble(self, report):
        if report.failed:
            self.write(report.nodeid, "failed", report.longreprtext)
        elif report.skipped:
            self.write(report.nodeid, "skipped", report.longrepr[2].removeprefix("Skipped: "))

    def pytest_collectreport(self, report):
        self.note_trouble(report)

    def pytest_collection_modifyitems(self, items):
        started = set(self.tests("started"))
        items[:] = [item for item in items if item.nodeid not in started]

    def pytest_collection_finish(self, session):
        for item in session.items:
            self.write(item.nodeid, "collected")

    def pytest_runtest_logstart(self, nodeid):
        self.write(nodeid, "started")

    def pytest_runtest_logreport(self, report):
        self.note_trouble(report)

    def pytest_runtest_logfinish(self, nodeid):
        self.write(nodeid, "finished")
