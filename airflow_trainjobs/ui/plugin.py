"""What Airflow loads through the `airflow.plugins` entry point."""

from __future__ import annotations

from importlib import import_module
from typing import Any
from urllib.parse import quote

from airflow.plugins_manager import AirflowPlugin

PREFIX = "trainjobs"
_ICON = (
    '<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 24 24" fill="none" stroke="{color}" stroke-width="2" '
    'stroke-linecap="round" stroke-linejoin="round"><path d="{path}"/></svg>'
)
_CURVE = "M3 3v18h18M7 6c1 7 5 10 13 10"


class _LazyApp:
    """Every worker loads every plugin, and only the API server should pay for importing the web stack."""

    async def __call__(self, scope: Any, receive: Any, send: Any) -> None:
        await import_module("airflow_trainjobs.ui.routes").app(scope, receive, send)


def _app(name: str, destination: str, route: str, icon_path: str) -> dict[str, Any]:
    # The navigation's current item is dark in the light theme too.
    light = _ICON.format(color="#7d92a8" if destination == "nav" else "#3d5873", path=icon_path)
    dark = _ICON.format(color="#c7cfd8", path=icon_path)
    return {
        "name": name,
        "destination": destination,
        "url_route": route,
        "bundle_url": f"{PREFIX}/static/{route}.js",  # relative, so that it works under any base URL
        "icon": f"data:image/svg+xml,{quote(light)}",
        "icon_dark_mode": f"data:image/svg+xml,{quote(dark)}",
    }


class TrainJobsPlugin(AirflowPlugin):
    name = "trainjobs"
    fastapi_apps = [{"name": "Training jobs", "app": _LazyApp(), "url_prefix": f"/{PREFIX}"}]  # noqa: RUF012
    react_apps = [  # noqa: RUF012
        _app("Experiments", "dag", "experiments", "M9 3h6M10 3v6L4 21h16L14 9V3M7 15h10"),
        _app("Training Job", "task_instance", "training-job", _CURVE),
        _app("Training", "nav", "training", _CURVE) | {"nav_top_level": True},
        _app("Training jobs", "dashboard", "training-widget", _CURVE),
    ]
