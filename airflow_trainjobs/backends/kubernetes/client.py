"""The Kubernetes API as raw JSON. The stock client's models cost far more CPU and memory than the requests do."""

from __future__ import annotations

import asyncio
import codecs
import contextlib
import json
import re
from collections.abc import AsyncGenerator, AsyncIterator, Callable, Mapping
from typing import Any

import aiohttp

from airflow_trainjobs.backends.kubernetes.credentials import Credentials, default_namespace, sign_in
from airflow_trainjobs.core.errors import BadConfig, Cause, TrainJobError, Unavailable
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.core.uris import plain_address
from airflow_trainjobs.engine.target import Target
from airflow_trainjobs.targets import find_target

Json = dict[str, Any]

MAX_REQUESTS = 16  # at a time; watches and log reads come on top
MERGE_PATCH = "application/merge-patch+json"
STRICT = {"fieldValidation": "Strict"}
CHUNK_BYTES = 64 * 1024
_WATCH_SECONDS = 300
_FORBIDDEN = re.compile(r'cannot (\w+) resource "([^"]+)" in API group "([^"]*)"(?: in the namespace "([^"]+)")?')
_ITEMS = re.compile(r'"items":\s*\[')
_BETWEEN_ITEMS = re.compile(r"[\s,]*")


class ApiRefusal(BadConfig):
    """The API server understood the request and said no."""

    def __init__(self, message: str, status: int = 400) -> None:
        super().__init__(message)
        self.status = status


class NotFound(ApiRefusal):
    pass


class ApiConflict(ApiRefusal):
    """The object exists already, or a precondition does not hold."""


class Expired(Unavailable):
    """A watch cannot go on from its resource version."""


def resource_path(api_version: str, plural: str, namespace: str, name: str | None = None) -> str:
    root = "apis" if "/" in api_version else "api"
    return f"/{root}/{api_version}/namespaces/{namespace}/{plural}" + (f"/{name}" if name else "")


def missing_permission(target: str, verb: str, resource: str, group: str, namespace: str | None) -> str:
    return (
        f"Connection {target!r} may not {verb} {resource}{f'.{group}' if group else ''} in namespace {namespace}. "
        "Grant that to its Role; deploy/kubernetes-rbac.yaml has what jobs and serving need."
    )


class KubernetesClient:
    """Raises `Unavailable` when asking again may help, `ApiRefusal` when not, and `no_capacity` for a full quota."""

    def __init__(self, target: Target) -> None:
        self.target = target
        self.namespace = default_namespace(target)
        self._credentials: Credentials | None = None
        self._signing_in = asyncio.Lock()
        self._slots = asyncio.Semaphore(MAX_REQUESTS)
        self._session: aiohttp.ClientSession | None = None

    @property
    def may_use_http2(self) -> bool:
        return bool(self._credentials and self._credentials.http2)

    async def request(self, method: str, path: str, body: Any = None, **options: Any) -> Json:
        """It takes the options of `stream`. A PATCH is a merge patch unless `content_type` says otherwise."""
        async with self._slots, self.stream(method, path, body, **options) as response:
            return json.loads(await response.read())

    async def get(self, path: str) -> Json | None:
        try:
            return await self.request("GET", path)
        except NotFound:
            return None

    async def delete(self, path: str, uid: str | None = None, propagation: str = "Foreground") -> None:
        """With its dependents, and only if it has that UID. The object stays visible until they are gone."""
        options = {"propagationPolicy": propagation, "preconditions": {"uid": uid} if uid else None}
        with contextlib.suppress(NotFound, ApiConflict):
            await self.request("DELETE", path, options)

    async def list_each(self, path: str, take: Callable[[Json], object], params: Mapping[str, str]) -> str:
        """Hand over a list's items as they arrive, in one request of any size. Returns its resource version."""
        decoder, utf8 = json.JSONDecoder(), codecs.getincrementaldecoder("utf-8")()
        text, head = "", None
        async with self._slots, self.stream("GET", path, params=params) as response:
            async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                text += utf8.decode(chunk)
                if head is None and (opening := _ITEMS.search(text)):
                    head, text = text[: opening.end()], text[opening.end() :]
                position = 0
                while head and (gap := _BETWEEN_ITEMS.match(text, position)) and text.startswith("{", gap.end()):
                    try:
                        item, position = decoder.raw_decode(text, gap.end())
                    except ValueError:
                        break  # the rest of it is in the next chunk
                    take(item)
                text = text[position:]
                await asyncio.sleep(0)  # reading buffered data never yields by itself
            return json.loads((head or "") + text)["metadata"]["resourceVersion"]

    async def watch(self, path: str, version: str, params: Mapping[str, str]) -> AsyncGenerator[tuple[str, Json]]:
        """Changes since `version`, until the server ends the watch."""
        query = {"watch": "1", "resourceVersion": version, "allowWatchBookmarks": "true", **params}
        query["timeoutSeconds"] = str(_WATCH_SECONDS)
        rest = b""
        async with self.stream("GET", path, params=query, quiet_seconds=_WATCH_SECONDS + 30) as response:
            async for chunk in response.content.iter_chunked(CHUNK_BYTES):
                *lines, rest = (rest + chunk).split(b"\n")
                for event in map(json.loads, lines):
                    if event["type"] == "ERROR":
                        raise Expired(event["object"].get("message", "The watch expired."))
                    yield event["type"], event["object"]
                await asyncio.sleep(0)

    @contextlib.asynccontextmanager
    async def stream(
        self,
        method: str,
        path: str,
        body: Any = None,
        *,
        params: Mapping[str, str] | None = None,
        content_type: str | None = None,
        quiet_seconds: float = 60,
    ) -> AsyncIterator[aiohttp.ClientResponse]:
        """A successful response whose body is still to be read. The caller bounds how many it holds."""
        options = {
            "params": params,
            "data": None if body is None else json.dumps(body).encode(),
            "timeout": aiohttp.ClientTimeout(connect=20, sock_read=quiet_seconds),
        }
        headers = {"Content-Type": content_type or (MERGE_PATCH if method == "PATCH" else "application/json")}
        try:
            credentials = await self.credentials()
            for is_last in (False, True):
                async with self._send(credentials, method, path, headers, **options) as response:
                    if response.status < 300:
                        yield response
                        return
                    status, message = response.status, _message(await response.read())
                if status == 404 and response.content_type != "application/json":
                    await self.require_ready()  # it may be a proxy's, with nothing behind it, and no word on a job
                if status == 401 and not is_last:
                    credentials = await self.credentials(stale=credentials)
                elif status == 403 and _FORBIDDEN.search(message) and not is_last:
                    await self.require_ready()
                else:
                    raise self._error(status, message)
        except (aiohttp.ClientError, OSError, json.JSONDecodeError) as error:
            if isinstance(error, aiohttp.ClientSSLError):
                self._credentials = None  # certificates may have been replaced
            reason = without_credentials(str(error)) or type(error).__name__
            raise Unavailable(f"The Kubernetes API of {self.target.name!r} did not answer: {reason}") from None

    async def address(self) -> str:
        """Where requests go now. Signing in again after a 401 reads the connection anew, and so can change it."""
        return plain_address((await self.credentials()).host)

    async def require_ready(self) -> None:
        """An API server that is starting forbids everything, until it has read the roles."""
        with contextlib.suppress(aiohttp.ClientError, OSError):
            async with self._send(await self.credentials(), "GET", "/readyz", {}) as response:
                if response.status == 200:
                    return
        raise Unavailable(f"The Kubernetes API of {self.target.name!r} refuses requests and is not ready.")

    async def close(self) -> None:
        if self._session:
            await self._session.close()
            self._session = None

    def _send(self, credentials: Credentials, method: str, path: str, headers: Json, **options: Any) -> Any:
        self._session = self._session or aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0),
            timeout=aiohttp.ClientTimeout(total=20),
            headers={"Accept": "application/json, */*", "Accept-Encoding": "identity", "User-Agent": "trainjobs"},
        )
        return self._session.request(
            method,
            credentials.host + path,
            headers=headers | credentials.headers,
            ssl=credentials.tls,
            server_hostname=credentials.server_name,
            proxy=credentials.proxy,
            **options,
        )

    async def credentials(self, stale: Credentials | None = None) -> Credentials:
        """Signs in the first time, and again if the present ones are `stale`."""
        async with self._signing_in:
            if self._credentials is None or self._credentials is stale:
                if stale:
                    with contextlib.suppress(BadConfig):  # the new token may be in the connection itself
                        self.target = await asyncio.to_thread(find_target, self.target.name)
                self._credentials = await asyncio.to_thread(sign_in, self.target)
            return self._credentials

    def _error(self, status: int, message: str) -> Exception:
        name = self.target.name
        if status == 410:
            return Expired(message)
        # Requests that race to update a quota's counter get a 409, which says nothing of the object asked for.
        is_quota_busy = "status unknown for quota" in message or "fulfilled on resourcequotas" in message
        if status >= 500 or status in (408, 429) or is_quota_busy:
            return Unavailable(f"The Kubernetes API of {name!r} answered {status}: {message}")
        if status == 401:
            return ApiRefusal(f"Kubernetes does not accept the credentials of connection {name!r}. Renew them.", status)
        if status == 403 and "exceeded quota" in message:
            return TrainJobError(message, Cause.NO_CAPACITY)
        if status == 403 and (denied := _FORBIDDEN.search(message)):
            return ApiRefusal(missing_permission(name, denied[1], denied[2], denied[3], denied[4]), status)
        return {404: NotFound, 409: ApiConflict}.get(status, ApiRefusal)(f"Kubernetes refused: {message}", status)


def _message(body: bytes) -> str:
    try:
        return str(json.loads(body)["message"])[:2000]
    except (ValueError, KeyError, TypeError):
        return body[:300].decode(errors="replace").strip()
