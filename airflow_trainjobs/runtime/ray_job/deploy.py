"""Adds our applications to Ray Serve, or deletes them: `python deploy.py REQUEST_JSON`.

Serve's REST API can only replace everyone's applications at once, so this runs in the cluster as a short job.
"""

from __future__ import annotations

import contextlib
import json
import logging
import os
import sys
import tempfile
from importlib import import_module
from pathlib import Path
from typing import Any

_TYPE = "ray.io/accelerator-type"
_PLACEMENT_OPTIONS = ("label_selector", "fallback_strategy", "accelerator_type", "placement_group_bundles")


def _application(request: dict[str, Any]) -> Any:
    from ray import serve

    # The code travels inside the deployment. Ray drops an uploaded package when its job ends, and a replica may have
    # to start again months later.
    package = request["package"]
    top = Path(package.partition(".")[0])
    files = {str(path): path.read_bytes() for path in top.rglob("*") if path.is_file()}

    def build() -> Any:
        folder = Path(tempfile.mkdtemp(prefix="trainjobs-"))
        for name, data in files.items():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            (folder / name).write_bytes(data)
        sys.path.insert(0, str(folder))
        app = getattr(import_module(f"{package}.{request['module']}"), request["factory"])(request["argument"])
        if not hasattr(app, "add_exception_handler"):  # older Rays take every application for Starlette's
            app.add_exception_handler = lambda *_: None
        return app

    @serve.ingress(build)
    class Ingress:
        pass

    deployment: Any = serve.deployment(Ingress)
    with contextlib.suppress(ValueError):  # before Ray 2.54, Serve takes no labels
        return deployment.options(**_off_gpu_nodes(request["deployment"])).bind()
    return deployment.options(**request["deployment"]).bind()


def _off_gpu_nodes(options: dict[str, Any]) -> dict[str, Any]:
    """A replica keeps its node from scaling down, so one with no GPU takes a GPU node only if no other has room."""
    import ray
    from ray.util.accelerators import accelerators

    actor = options["ray_actor_options"]
    is_placed = any(name in actor or name in options for name in _PLACEMENT_OPTIONS)
    if actor.get("num_gpus") or is_placed:
        return options
    # No selector asks for a label's absence. Types cover nodes yet to come, and ids those whose type Ray does not know.
    nodes = [node for node in ray.nodes() if node["Alive"] and node["Resources"].get("GPU")]
    types = [value for name, value in vars(accelerators).items() if name.isupper() and isinstance(value, str)]
    types += [node["Labels"][_TYPE] for node in nodes if _TYPE in node["Labels"]]
    avoided = {_TYPE: types, "ray.io/node-id": [node["NodeID"] for node in nodes]}
    selector = {label: f"!in({','.join(sorted(set(values)))})" for label, values in avoided.items() if values}
    preference = {"label_selector": selector, "fallback_strategy": [{"label_selector": {}}]}
    return {**options, "ray_actor_options": {**actor, **preference}}


def handle(request: dict[str, Any]) -> dict[str, Any]:
    # Otherwise Serve's controller, and so everyone's applications, would inherit this job's runtime_env.
    os.environ.pop("RAY_JOB_CONFIG_JSON_ENV_VAR", None)
    import ray

    try:
        from ray import serve
    except ImportError as error:
        return {"refused": f"{error} Install ray[serve] on every Ray node."}
    ray.init(log_to_driver=False, logging_level=logging.ERROR)
    if "delete" in request:
        for name in request["delete"]:
            serve.delete(name)
        return {}
    try:
        target = serve.RunTarget(_application(request), name=request["name"], route_prefix=request["route"])
    except (TypeError, ValueError) as error:
        return {"refused": f"{error} Check patch['ray'], which takes the options of a Serve deployment."}
    serve.start(proxy_location="HeadOnly", http_options=request["http"])  # changes nothing where Serve already runs
    serve.run_many([target], wait_for_applications_running=False)
    return {}


if __name__ == "__main__":
    print(json.dumps({"trainjob": 1, "outputs": handle(json.loads(sys.argv[1]))}))
