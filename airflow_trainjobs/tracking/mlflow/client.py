"""One MLflow server, as an Airflow connection describes it."""

from __future__ import annotations

import asyncio
import json
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any
from urllib.parse import quote, urlsplit

import aiohttp

from airflow_trainjobs.compat.lookups import find_connection
from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.redaction import without_credentials
from airflow_trainjobs.core.uris import has_scheme
from airflow_trainjobs.core.values import parse_extra, parse_flag, parse_seconds, parse_text

CONNECTION_TYPE = "mlflow"
REQUEST_SECONDS = 15
FIRST_WAIT_SECONDS = 3


class MlflowError(Exception):
    """`code` is MLflow's own, if it was MLflow that answered."""

    def __init__(self, message: str, code: str = "") -> None:
        super().__init__(message)
        self.code = code


class Server:
    def __init__(self, connection: Any) -> None:
        self.conn_id, host = connection.conn_id, (connection.host or "").strip().partition("#")[0].rstrip("/")
        if connection.conn_type != CONNECTION_TYPE:
            raise BadConfig(f"Connection {self.conn_id!r} has type {connection.conn_type!r}. tracking needs 'mlflow'.")
        try:
            parts = urlsplit(host if has_scheme(host) else f"{parse_text(connection.schema) or 'http'}://{host}")
            port = f":{connection.port}" if connection.port and not parts.port else ""
            extra = parse_extra(connection.extra)
        except ValueError:
            raise BadConfig(f"Connection {self.conn_id!r} has a host or an extra that cannot be read.") from None
        if parts.scheme not in ("http", "https") or not parts.hostname or "@" in parts.netloc:
            raise BadConfig(
                f"Connection {self.conn_id!r} needs a tracking server's address as its host, such as "
                "http://mlflow:5000. Put any user and password in their own fields."
            )
        self.url = f"{parts.scheme}://{parts.netloc}{port}{parts.path}"
        self.job_url = (parse_text(extra.get("job_url")) or self.url).rstrip("/")
        self.ui_url = (parse_text(extra.get("ui_url")) or self.url).rstrip("/")
        self.experiment = parse_text(extra.get("experiment"))
        self.alias = parse_text(extra.get("alias")) or "champion"
        self.first_wait = parse_seconds("wait", parse_text(extra.get("wait")) or FIRST_WAIT_SECONDS)
        self.headers = {}
        if connection.login:
            self.headers["Authorization"] = aiohttp.BasicAuth(connection.login, connection.password or "").encode()
        elif connection.password:
            self.headers["Authorization"] = f"Bearer {connection.password.strip()}"
        self.tls: ssl.SSLContext | bool = parse_flag("verify", parse_text(extra.get("verify")) or True)
        if self.tls and (authority := parse_text(extra.get("ca_file"))):
            try:
                self.tls = ssl.create_default_context(cafile=authority)
            except OSError as error:
                raise BadConfig(f"The ca_file of connection {self.conn_id!r} cannot be used: {error}") from None

    @asynccontextmanager
    async def client(self, seconds: float) -> AsyncIterator[MlflowClient]:
        """All that is done with it must end within `seconds`."""
        try:
            async with asyncio.timeout(seconds), aiohttp.ClientSession(headers=self.headers, trust_env=True) as session:
                yield MlflowClient(self, session)
        except TimeoutError:
            raise MlflowError(f"MLflow at {self.url} did not answer in time") from None
        except KeyError:
            raise MlflowError(
                f"{self.url} does not answer as MLflow does. In connection {self.conn_id!r}, check its host"
            ) from None
        except aiohttp.ClientError as error:
            reason = without_credentials(str(error))
            raise MlflowError(f"MLflow at {self.url} cannot be reached ({reason})") from None


def find_server(conn_id: str) -> Server:
    """Blocks, and raises `Unavailable` if Airflow gives no answer."""
    if (connection := find_connection(conn_id)) is None:
        raise BadConfig(f"tracking names {conn_id!r}, and Airflow has no such connection. Add one of type mlflow.")
    return Server(connection)


class MlflowClient:
    def __init__(self, server: Server, session: aiohttp.ClientSession) -> None:
        self.server, self._session = server, session

    async def get(self, path: str, **query: Any) -> dict[str, Any]:
        return await self._ask("GET", f"mlflow/{path}", params=query)

    async def post(self, path: str, **body: Any) -> dict[str, Any]:
        return await self._ask("POST", f"mlflow/{path}", json=body)

    async def download(self, path: str, folder: Path) -> None:
        """A folder of the artifacts that the server itself keeps."""
        for item in (await self._ask("GET", "mlflow-artifacts/artifacts", params={"path": path})).get("files", []):
            name = Path(item["path"]).name
            if name in ("", ".."):
                continue
            if item.get("is_dir"):
                await self.download(f"{path}/{name}", folder / name)
                continue
            await asyncio.to_thread(folder.mkdir, parents=True, exist_ok=True)
            url = f"{self.server.url}/api/2.0/mlflow-artifacts/artifacts/{quote(f'{path}/{name}')}"
            unhurried = aiohttp.ClientTimeout(sock_read=300)
            async with self._session.get(url, ssl=self.server.tls, raise_for_status=True, timeout=unhurried) as reply:
                with (folder / name).open("wb") as file:
                    async for chunk in reply.content.iter_chunked(2**20):
                        file.write(chunk)

    async def _ask(self, method: str, path: str, **content: Any) -> dict[str, Any]:
        url, timeout = self.server.url, aiohttp.ClientTimeout(total=max(REQUEST_SECONDS, self.server.first_wait))
        options = {"ssl": self.server.tls, "timeout": timeout, **content}
        async with self._session.request(method, f"{url}/api/2.0/{path}", **options) as response:
            text, status = await response.text(errors="replace"), response.status
        try:
            reply = json.loads(text)
        except ValueError:
            reply = None
        if isinstance(reply, dict) and status == 200:
            return reply
        if isinstance(reply, dict) and "error_code" in reply:
            raise MlflowError(f"MLflow refused {path}: {reply.get('message')!s:.500}", reply["error_code"])
        if status >= 500:
            raise MlflowError(f"MLflow at {url} answered {status}")
        fix = "its credentials, and the server's --allowed-hosts" if status in (401, 403) else "its host"
        raise MlflowError(
            f"{url} answered {status}, not as MLflow does. In connection {self.server.conn_id!r}, check {fix}"
        )
