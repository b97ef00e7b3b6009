"""A page that asks a served model about an image, a text or a row. The browser reads images, so this needs no library.

`WebApp(config)` is an ASGI application. Or run it with CONFIG_JSON, adding `host` and `port`.
The config has `server_url`, `model_name`, `model_version` and `prefix`. Under the prefix:

    GET  /              the page; it never asks the server, so it suits a liveness or readiness probe
    GET  /api/health    the config, and `error` if the model cannot be used
    GET  /api/model     the version in use, its card, and the form that the page shows for it
    POST /api/classify  {"pixels": [0-255, row by row, channels together]} -> {"classes": [{"label", "probability"}]}
    POST /api/predict   {"instances": [...]} -> {"predictions": [...]}, for a model that takes JSON, not tensors
"""

from __future__ import annotations

import asyncio
import json
import math
import sys
from collections.abc import Callable
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from typing import Any, NamedTuple

from .card import find_problem, input_tensor, reads_handwriting
from .clients import ModelError, connect

BODY_BYTES = 16 * 2**20
TOP_CLASSES = 5
_CONTENT_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css"}
_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src 'self' data: blob:",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-store",
}


class Reply(NamedTuple):
    status: int
    headers: dict[str, str]
    body: bytes


class VersionInUse(NamedTuple):
    version: str
    card: dict[str, Any]
    form: dict[str, Any]  # its "kind" is "image", or what a model that takes JSON says of itself


def _json(value: object, status: int = 200) -> Reply:
    try:
        text = json.dumps(value, allow_nan=False)
    except ValueError:  # browsers refuse a bare NaN or Infinity, so they go as text
        text = json.dumps(json.loads(json.dumps(value), parse_constant=str))
    return Reply(status, {**_HEADERS, "Content-Type": "application/json"}, text.encode())


class WebApp:
    def __init__(self, config: dict[str, Any]) -> None:
        self.config = {key: config.get(key) for key in ("server_url", "model_name", "model_version", "prefix")}
        self.base = f"/{config.get('prefix') or ''}".rstrip("/")
        self.model = connect(config["server_url"], config["model_name"], config.get("model_version"))
        self.introductions: dict[str, dict[str, Any] | None] = {}
        self.files = {f"/{path.name}": _file(path) for path in Path(__file__).parent.glob("page*.*")}
        self.files["/"] = self.files.pop("/page.html")

    def handle(self, method: str, path: str, body: bytes) -> Reply:
        """Blocks on the server. `path` is whole, prefix included."""
        if self.base and path in ("/", self.base):
            return Reply(307, {"Location": f"{self.base}/"}, b"")
        route = path[len(self.base) :] if path.startswith(f"{self.base}/") else None
        try:
            if method == "GET" and route in self.files:
                return self.files[route]
            if (method, route) == ("GET", "/api/health"):
                return self._health()
            if (method, route) == ("GET", "/api/model"):
                return _json({"name": self.config["model_name"], **self._describe()._asdict()})
            if (method, route) == ("POST", "/api/classify"):
                return self._ask(self._classify, body)
            if (method, route) == ("POST", "/api/predict"):
                return self._ask(self._predict, body)
        except ModelError as error:
            return _json({"error": str(error)}, 502)
        return _json({"error": f"There is no such page. Try {self.base}/"}, 404)

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        if scope["type"] != "http":
            return
        body, more = bytearray(), True
        while more and len(body) <= BODY_BYTES:
            message = await receive()
            body += message.get("body", b"")
            more = message.get("more_body", False)
        # Servers differ on whether the path of a mounted application includes where it is mounted.
        path, mount = scope["path"], scope.get("root_path", "").rstrip("/")
        path = path if f"{path}/".startswith(f"{mount}/") else mount + path
        reply = await asyncio.get_running_loop().run_in_executor(None, self.handle, scope["method"], path, bytes(body))
        headers = [(name.lower().encode(), value.encode()) for name, value in reply.headers.items()]
        await send({"type": "http.response.start", "status": reply.status, "headers": headers})
        await send({"type": "http.response.body", "body": reply.body})

    def _health(self) -> Reply:
        try:
            version = self._describe().version
        except ModelError as error:
            return _json({"config": self.config, "error": str(error), "lasting": error.lasting}, 503)
        return _json({"config": self.config, "version": version})

    def _describe(self) -> VersionInUse:
        try:
            return self._describe_once()
        except ModelError as error:
            if not error.lasting:
                raise
        return self._describe_once()  # the version may have gone between one question about it and the next

    def _describe_once(self) -> VersionInUse:
        version, card = self.model.describe()
        if version not in self.introductions:
            self.introductions[version] = self.model.introduce(version)
        introduction = self.introductions[version]
        if introduction:
            return VersionInUse(version, card or {}, introduction)
        problem = find_problem(card) if card else "have the job write card.json beside the model"
        if problem or not card:
            model = f"Version {version} of {self.config['model_name']}"
            raise ModelError(f"{model} needs a card that says how to classify an image: {problem}.", lasting=True)
        return VersionInUse(version, card, {"kind": "image", "handwriting": reads_handwriting(card)})

    def _ask(self, question: Callable[[VersionInUse, bytes], Reply], body: bytes) -> Reply:
        """Asks once more if another version took over meanwhile."""
        served = self._describe()
        try:
            reply = question(served, body)
        except ModelError as error:
            reply = _json({"error": str(error)}, 502)
        if reply.status == 200:
            return reply
        latest = self._describe()
        return reply if latest.version == served.version else question(latest, body)

    def _predict(self, served: VersionInUse, body: bytes) -> Reply:
        if served.form["kind"] == "image":
            return _json({"error": "The model takes an image, at api/classify. Reload the page."}, 400)
        try:
            instances = json.loads(body)["instances"]
        except (ValueError, KeyError, TypeError, RecursionError):
            instances = None
        if not isinstance(instances, list) or not instances:
            return _json({"error": 'Send {"instances": [...]}, with at least one instance.'}, 400)
        try:
            return _json({"version": served.version, "predictions": self.model.predict(served.version, instances)})
        except ModelError as error:
            return _json({"error": str(error)}, 400 if error.lasting else 502)

    def _classify(self, served: VersionInUse, body: bytes) -> Reply:
        version, card, form = served
        if form["kind"] != "image":
            return _json({"error": "The model takes instances, at api/predict. Reload the page."}, 400)
        try:
            tensor = input_tensor(json.loads(body)["pixels"], card["input"])
        except (ValueError, KeyError, TypeError, RecursionError):
            size = "{width} x {height} x {channels}".format(**card["input"])
            return _json({"error": f"The model takes {size} pixel values from 0 to 255. Reload the page."}, 400)
        output = card.get("output", {})
        request: dict[str, Any] = {"inputs": [tensor]}
        if "name" in output:
            request["outputs"] = [{"name": output["name"]}]
        scores = self.model.infer(version, request)["outputs"][0]["data"]
        if len(scores) != len(card["labels"]) or not all(map(math.isfinite, scores)):
            raise ModelError(f"The model did not give one finite score for each of its {len(card['labels'])} labels.")
        if output.get("kind") != "probabilities":
            highest = max(scores)
            scores = [math.exp(score - highest) for score in scores]
        total = sum(scores) or 1
        top = sorted(zip(card["labels"], scores), key=lambda pair: -pair[1])[:TOP_CLASSES]
        classes = [{"label": label, "probability": score / total} for label, score in top]
        return _json({"version": version, "classes": classes})


def _file(path: Path) -> Reply:
    content_type = _CONTENT_TYPES.get(path.suffix, "text/plain")
    return Reply(200, {**_HEADERS, "Content-Type": f"{content_type}; charset=utf-8"}, path.read_bytes())


def main(config: dict[str, Any]) -> None:
    app = WebApp(config)

    class Handler(BaseHTTPRequestHandler):
        timeout = 60

        def do_GET(self) -> None:
            length = self.headers.get("Content-Length") or "0"
            if length.isdecimal() and int(length) <= BODY_BYTES:
                reply = app.handle(self.command, self.path.partition("?")[0], self.rfile.read(int(length)))
            else:
                reply = _json({"error": f"A request may hold up to {BODY_BYTES} bytes."}, 413)
            self.send_response(reply.status)
            for name, value in {**reply.headers, "Content-Length": str(len(reply.body))}.items():
                self.send_header(name, value)
            self.end_headers()
            self.wfile.write(reply.body)

        do_POST = do_GET

        def log_request(self, code: Any = "-", size: Any = "-") -> None:
            """Probes would fill the log."""

    address = (config.get("host", "127.0.0.1"), config.get("port", 8080))
    ThreadingHTTPServer.request_queue_size = 128
    server = ThreadingHTTPServer(address, Handler)
    server.serve_forever()


if __name__ == "__main__":
    main(json.loads(sys.argv[1]))
