"""Long GETs that share sockets, over HTTP/2. aiohttp does not speak it, and httpx keeps to one connection."""

from __future__ import annotations

import asyncio
import ssl
from typing import Any, Protocol, cast
from urllib.parse import urlsplit

from h2 import events
from h2.config import H2Configuration
from h2.connection import H2Connection
from h2.errors import ErrorCodes
from h2.exceptions import H2Error
from hpack import NeverIndexedHeaderTuple

from airflow_trainjobs.backends.kubernetes.credentials import Credentials

STREAMS_A_SOCKET = 100  # an API server's default
_CONNECT_SECONDS = 20


class NoHttp2(Exception):
    """The server, or something in front of it, speaks only HTTP/1.1."""


class Receiver(Protocol):
    def receive(self, data: bytes) -> None: ...

    def end(self) -> None:
        """The response is over, whether it was whole, cut or refused."""


class Connection(asyncio.Protocol):
    """It keeps the protocol's default window of 64 KiB, which bounds the work that one turn of the loop is given."""

    _transport: asyncio.Transport

    def __init__(self, host: str) -> None:
        self.host = host
        self.receivers: dict[int, Receiver] = {}
        self.is_closed = False
        # Normalizing would keep the token out of the header table, and encoding it anew costs more than all the rest.
        self._h2 = H2Connection(H2Configuration(normalize_outbound_headers=False, validate_outbound_headers=False))
        self._has_settings_or_closed = asyncio.Event()
        self._has_answered = True
        self._uses_certificate = False

    @classmethod
    async def open(cls, credentials: Credentials, tls: ssl.SSLContext) -> Connection:
        url, connection = urlsplit(credentials.host), cls(credentials.host)
        async with asyncio.timeout(_CONNECT_SECONDS):
            transport, _ = await asyncio.get_running_loop().create_connection(
                lambda: connection,
                url.hostname or "",
                url.port or 443,
                ssl=tls,
                server_hostname=credentials.server_name,
            )
            try:
                if transport.get_extra_info("ssl_object").selected_alpn_protocol() != "h2":
                    raise NoHttp2
                await connection._has_settings_or_closed.wait()
                if not connection.has_room:
                    raise ConnectionError("The connection takes no requests.")
            except BaseException:
                connection.close()
                raise
        return connection

    @property
    def has_room(self) -> bool:
        most = min(STREAMS_A_SOCKET, self._h2.remote_settings.max_concurrent_streams)
        return not self.is_closed and len(self.receivers) < most

    def get(self, credentials: Credentials, path: str, receiver: Receiver) -> int:
        """Returns the request's number. It is sent by the next `flush`."""
        url, number = urlsplit(credentials.host), self._h2.get_next_available_stream_id()
        headers: list[tuple[Any, ...]] = [(":method", "GET"), (":scheme", "https")]
        headers += [(":authority", url.netloc.rpartition("@")[2]), NeverIndexedHeaderTuple(":path", url.path + path)]
        headers += [("user-agent", "trainjobs"), *((key.lower(), value) for key, value in credentials.headers.items())]
        self._h2.send_headers(number, headers, end_stream=True)
        self.receivers[number] = receiver
        self._uses_certificate = not credentials.headers
        return number

    def cancel(self, number: int) -> None:
        if self.receivers.pop(number, None):
            try:
                self._h2.reset_stream(number, ErrorCodes.CANCEL)
            except H2Error:
                return  # its end is among the frames that are being handed out
            self.flush()

    def flush(self) -> None:
        if not self.is_closed and (data := self._h2.data_to_send()):
            self._transport.write(data)

    def keep_alive(self) -> None:
        """A load balancer drops a quiet connection, and may not say so. One that ignored the last ping is closed."""
        if not (self._has_answered and self.receivers):
            self.close()
        elif not self.is_closed:
            self._has_answered = False
            self._h2.ping(b"trainjob")
            self.flush()

    def close(self) -> None:
        self.is_closed = True
        self._has_settings_or_closed.set()
        self._transport.abort()
        while self.receivers:
            self.receivers.popitem()[1].end()

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        if transport.get_extra_info("ssl_object").selected_alpn_protocol() == "h2":
            self._h2.initiate_connection()
            self.flush()

    def connection_lost(self, exc: Exception | None) -> None:
        self.close()

    def data_received(self, data: bytes) -> None:
        self._has_answered = True
        try:
            for event in self._h2.receive_data(data):
                self._take(event)
        except H2Error:
            self.close()
        self.flush()

    def _take(self, event: events.Event) -> None:
        if isinstance(event, events.DataReceived):
            self._h2.acknowledge_received_data(event.flow_controlled_length, event.stream_id)
            if receiver := self.receivers.get(event.stream_id):
                receiver.receive(event.data)
        elif isinstance(event, events.ResponseReceived):
            status = dict(event.headers)[b":status"]
            if status == b"401" and self._uses_certificate:
                self.close()  # only a new connection can show a renewed one
            elif status != b"200" and (receiver := self.receivers.get(event.stream_id)):
                self.cancel(event.stream_id)
                receiver.end()
        elif isinstance(event, events.StreamEnded | events.StreamReset):
            if receiver := self.receivers.pop(event.stream_id, None):
                receiver.end()
        elif isinstance(event, events.RemoteSettingsChanged):
            self._has_settings_or_closed.set()
        elif isinstance(event, events.ConnectionTerminated):
            self.close()
