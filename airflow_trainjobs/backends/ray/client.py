"""HTTP to a Ray dashboard. Whatever is not Ray's own answer becomes `Unavailable` or `BadConfig`."""

from __future__ import annotations

import asyncio
import json
from collections.abc import AsyncIterator, Mapping
from contextlib import asynccontextmanager
from http import HTTPStatus
from io import BytesIO
from typing import Any
from urllib.parse import quote

import aiohttp

from airflow_trainjobs.backends.ray.connection import RayAddress
from airflow_trainjobs.core.errors import BadConfig, Unavailable
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.engine.proxies import proxy_for

JobDetails = dict[str, Any]  # Ray's record of a job

SOCKETS = 8  # the dashboard's state API turns callers away beyond 100 at once, whoever they are
_TIMEOUT = aiohttp.ClientTimeout(sock_connect=15, sock_read=90)


class RayError(Unavailable):
    """An error status. Ray gives 500 for much that is not its own fault, so callers read the text."""

    def __init__(self, url: str, status: int, text: str, hint: str = "") -> None:
        super().__init__(f"Ray at {url} answered {status}: {last_line(text)}{hint}")
        self.status, self.text = status, text


def last_line(text: str) -> str:
    """Ray answers with whole tracebacks."""
    return next((line.strip() for line in reversed(text.splitlines()) if line.strip(" .")), "")[:500]


def job_path(name: str) -> str:
    return f"/api/jobs/{quote(name, safe='')}"


class RayClient:
    def __init__(self, target: str, endpoint: RayAddress) -> None:
        self._target, self._endpoint = target, endpoint
        self._session: aiohttp.ClientSession | None = None
        self._proxy = proxy_for(endpoint.url)
        self._hint = " (This went through a proxy. To go direct, add the host to NO_PROXY.)" if self._proxy else ""

    @asynccontextmanager
    async def open(self, method: str, path: str, **options: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        url = self._endpoint.url
        if self._session is None:
            connector = aiohttp.TCPConnector(limit=SOCKETS, ssl=self._endpoint.tls)
            self._session = aiohttp.ClientSession(connector=connector, timeout=_TIMEOUT)
        try:
            async with self._session.request(
                method, url + path, headers=self._endpoint.headers, proxy=self._proxy, allow_redirects=False, **options
            ) as response:
                if response.status in (HTTPStatus.UNAUTHORIZED, HTTPStatus.FORBIDDEN):
                    raise BadConfig(
                        f"Ray at {url} refused the token ({response.status} {response.reason}). "
                        f"Put the cluster's RAY_AUTH_TOKEN in the password of connection {self._target!r}.{self._hint}"
                    )
                if response.status != HTTPStatus.OK:
                    raise RayError(url, response.status, await response.text(errors="replace"), self._hint)
                yield response
        except aiohttp.ClientConnectorCertificateError as error:
            raise BadConfig(
                f"The certificate of Ray at {url} is not trusted ({error.certificate_error}). "
                f"Set ca_file in connection {self._target!r}."
            ) from None
        except (aiohttp.ClientError, TimeoutError) as error:
            # Not its repr, which holds the request's headers.
            reason = without_credentials(str(error)) or type(error).__name__
            raise Unavailable(f"Ray at {url} did not answer: {reason}{self._hint}") from None

    async def call(self, method: str, path: str, **options: Any) -> Any:
        async with self.open(method, path, **options) as response:
            body = await response.read()
        try:
            if len(body) < 100_000:
                return json.loads(body)
            # The hook is Python code, so the thread lets go of the interpreter now and then.
            return await asyncio.to_thread(json.loads, body, object_hook=lambda item: item)
        except ValueError:
            raise Unavailable(f"{self._endpoint.url} answered with something other than Ray's JSON.") from None

    async def call_job(self, method: str, name: str, action: str = "") -> Any:
        """None if Ray has no such job. A gateway's 404 is no evidence of that."""
        try:
            return await self.call(method, job_path(name) + action)
        except RayError as error:
            if error.status == HTTPStatus.NOT_FOUND and f"{name} does not exist" in error.text:
                return None
            raise

    async def version(self) -> str | None:
        """None if it cannot be had, which is no reason to stop a task."""
        try:
            return str((await self.call("GET", "/api/version"))["ray_version"])
        except (BadConfig, Unavailable, KeyError, TypeError):
            return None

    async def query(self, table: str, key: str, value: str) -> list[dict[str, Any]]:
        """Rows of Ray's state API. For most keys, Ray cuts a table at 10,000 rows before it filters them."""
        params = {"filter_keys": key, "filter_predicates": "=", "filter_values": value, "limit": 10_000}
        return (await self.call("GET", f"/api/v0/{table}", params=params))["data"]["result"]["result"]

    async def submit(self, request: Mapping[str, Any]) -> None:
        try:
            await self.call("POST", "/api/jobs/", json=request)
        except RayError as error:
            if f"{request['submission_id']} already exists" in error.text:
                return
            if error.status == HTTPStatus.BAD_REQUEST or "status code 400" in error.text:
                raise BadConfig(
                    f"Ray refused the job: {last_line(error.text)} Check patch= and the resources."
                ) from None
            raise self._explain(error) from None

    async def upload(self, uri: str, archive: bytes) -> None:
        path = f"/api/packages/{uri.replace('://', '/')}"
        try:
            # Asking also keeps Ray from dropping the package for the next ten minutes.
            async with self.open("GET", path):
                return
        except RayError as error:
            if error.status != HTTPStatus.NOT_FOUND:
                raise self._explain(error) from None
        try:
            async with self.open("PUT", path, data=BytesIO(archive)):
                return
        except RayError as error:
            if error.status == HTTPStatus.REQUEST_ENTITY_TOO_LARGE:
                raise BadConfig(
                    f"Ray, or a gateway before it, refused {len(archive)} bytes of code as too large. "
                    "Move data out of the folder, or list it in runtime_env's excludes."
                ) from None
            raise self._explain(error) from None

    def _explain(self, error: RayError) -> Exception:
        """Before there is a job, an address that is plainly not Ray's is worth no second try."""
        if error.status in (301, 302, 303, 307, 308, HTTPStatus.NOT_FOUND, HTTPStatus.METHOD_NOT_ALLOWED):
            return BadConfig(
                f"{self._endpoint.url} answered {error.status}, which a Ray dashboard would not. Check the host, "
                f"port and scheme of connection {self._target!r}, and any headers that its gateway needs."
            )
        return error

    async def close(self) -> None:
        if self._session is not None:
            await self._session.close()
            self._session = None
