"""As much of Kubernetes' API server as gpupool-dra uses, on loopback, with faults on demand."""

import contextlib
import json
import random
import threading
import uuid
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, urlsplit

from support.dra import NAME

RESOURCES = "/apis/resource.k8s.io/v1"
SLICES = f"{RESOURCES}/resourceslices"
UNITS = {"Ki": 1 << 10, "Mi": 1 << 20, "Gi": 1 << 30}


def capacity_of(device):
    text = device["capacity"]["memory"]["value"]
    return int(text[:-2]) * UNITS[text[-2:]]


def failure(code, reason, **more):
    return code, {"kind": "Status", "reason": reason, "message": f"it is {reason}", **more}


class Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError):
            super().handle()

    def serve(self):
        body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
        code, reply = self.server.api.answer(self, json.loads(body or "null"))
        data = reply if isinstance(reply, bytes) else json.dumps(reply).encode()
        self.send_response(code)
        self.send_header("Content-Length", str(len(data)))
        self.end_headers()
        self.wfile.write(data)

    do_GET = do_PATCH = do_DELETE = serve

    def log_message(self, *_):
        pass


class FakeApiServer:
    def __init__(self, folder):
        self.objects, self.requests, self.lock = {}, [], threading.RLock()
        self.random = random.Random(1)
        self.has_gate = True
        # It gets each request's method and path, and may wait, or give another answer.
        self.intercept = lambda method, path: None
        self.token_file = folder / "api.token"
        self.set_token("first")
        self.node = self.add("/api/v1/nodes/n1")
        self.server = ThreadingHTTPServer(("127.0.0.1", 0), Handler)
        self.server.api, self.server.block_on_close = self, False
        url = f"http://127.0.0.1:{self.server.server_port}"
        self.flags = [f"--api-server={url}", f"--api-token-file={self.token_file}"]

    def __enter__(self):
        threading.Thread(target=self.server.serve_forever, args=[0.01], daemon=True).start()
        return self

    def __exit__(self, *_):
        self.server.shutdown()
        self.server.server_close()

    def set_token(self, token):
        self.token_file.write_text(f"{token}\n")
        self.token = token

    def new_uid(self):
        return str(uuid.UUID(int=self.random.getrandbits(128)))

    def add(self, path, **metadata):
        metadata = {"name": path.rpartition("/")[2], "uid": self.new_uid()} | metadata
        with self.lock:
            self.objects[path] = {"metadata": metadata}
            return self.objects[path]

    def add_namespace(self, name, **metadata):
        return self.add(f"/api/v1/namespaces/{name}", **metadata)

    def namespace(self, name):
        return self.objects.get(f"/api/v1/namespaces/{name}") or self.add_namespace(name)

    def result(self, device_uuid, size, **changes):
        """What the scheduler gives a request."""
        device = device_uuid.lower()
        place = {"request": "gpu", "driver": NAME, "pool": f"n1/{device}", "device": device}
        return place | {"shareID": self.new_uid(), "consumedCapacity": {"memory": size}} | changes

    def add_claim(self, name, *results, namespace="team", **metadata):
        self.namespace(namespace)
        path = f"{RESOURCES}/namespaces/{namespace}/resourceclaims/{name}"
        with self.lock:
            claim = self.add(path, namespace=namespace, **metadata)
            claim["status"] = {"allocation": {"devices": {"results": list(results)}}}
        return claim

    def delete(self, *objects):
        with self.lock:
            self.objects = {at: each for at, each in self.objects.items() if each not in objects}

    def slices(self):
        with self.lock:
            return [each for path, each in self.objects.items() if path.startswith(SLICES)]

    def capacities(self):
        devices = [device for each in self.slices() for device in each["spec"]["devices"]]
        return {each["attributes"]["uuid"]["string"]: capacity_of(each) for each in devices}

    def count(self, method, words):
        return sum(each == method and words in path for each, path in list(self.requests))

    def answer(self, request, body):
        method, url = request.command, urlsplit(request.path)
        self.requests.append((method, request.path))
        if request.headers["Authorization"] != f"Bearer {self.token}":
            return failure(401, "Unauthorized")
        if other := self.intercept(method, url.path):
            return other
        with self.lock:
            if method == "PATCH":
                return self.apply(url, body)
            if url.path == SLICES:
                return 200, {"items": self.slices()}
            if url.path not in self.objects:
                return failure(404, "NotFound", details={"name": url.path.rpartition("/")[2]})
            return 200, self.objects.pop(url.path) if method == "DELETE" else self.objects[url.path]

    def apply(self, url, body):
        for device in [] if self.has_gate else body["spec"]["devices"]:
            del device["allowMultipleAllocations"], device["capacity"]["memory"]["requestPolicy"]
        if "dryRun" not in parse_qs(url.query):
            self.objects[url.path] = body
        return 200, body
