"""From an Airflow connection to a Ray dashboard's address and the way to sign in there."""

from __future__ import annotations

import difflib
import json
import os
import re
import ssl
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import parse_qs, urlsplit

from airflow_trainjobs.core.errors import BadConfig
from airflow_trainjobs.core.redaction import Redactor
from airflow_trainjobs.core.uris import has_scheme, scheme_of
from airflow_trainjobs.core.values import parse_extra, parse_flag, parse_text

if TYPE_CHECKING:
    from airflow_trainjobs.engine.target import ConnectionFields

DASHBOARD_PORT = 8265
_KEYS = ("verify", "ca_file", "client_cert", "client_key", "headers", "cookies", "dashboard_url", "serve_url")
_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)


@dataclass(frozen=True)
class RayAddress:
    url: str
    dashboard_url: str  # as people's browsers reach it
    serve_url: str  # Ray Serve's HTTP proxy
    headers: dict[str, str] = field(repr=False)
    tls: ssl.SSLContext | bool = True


def read_connection(connection: ConnectionFields) -> RayAddress:
    """Blocks on certificate files and on a vendor's plugin."""
    name = f"Connection {connection.conn_id!r}"
    extra = _read_extra(name, connection.extra)
    token = parse_text(connection.password)
    # `address` is where astro-provider-ray keeps it.
    address = parse_text(connection.host) or parse_text(extra.get("address"))
    if address is None:
        address = parse_text(os.environ.get("RAY_API_SERVER_ADDRESS")) or parse_text(os.environ.get("RAY_ADDRESS"))
        token = token or parse_text(os.environ.get("RAY_AUTH_TOKEN"))
    if address is None or address == "auto":
        raise BadConfig(f"{name} has no host, and RAY_ADDRESS names none. Set the host to the Ray dashboard's address.")
    headers, cookies = _pairs(name, extra, "headers"), _pairs(name, extra, "cookies")
    scheme = scheme_of(address.lower())
    if scheme == "ray":
        raise BadConfig(f"{name} names a Ray Client address. Give the dashboard's, such as http://HEAD:8265.")
    if scheme not in (None, "http", "https"):
        address, headers, cookies = _ask_plugin(name, address, headers, cookies)
    url = _url(name, address, parse_text(connection.schema), connection.port)
    if token:
        # A gateway may want Authorization for itself, and Ray reads this one too.
        taken = "authorization" in map(str.lower, headers)
        headers["X-Ray-Authorization" if taken else "Authorization"] = f"Bearer {token.removeprefix('Bearer ')}"
    if cookies:
        headers["Cookie"] = "; ".join(f"{key}={value}" for key, value in cookies.items())
    for key, value in headers.items():
        if not _HEADER_NAME.fullmatch(key) or not value.isprintable():
            raise BadConfig(f"{name} gives the header {key!r} a character that HTTP forbids. Check it and the token.")
    host = urlsplit(url).hostname or ""
    dashboard_url, serve_url = parse_text(extra.get("dashboard_url")), parse_text(extra.get("serve_url"))
    return RayAddress(
        url=url,
        dashboard_url=_url(name, dashboard_url) if dashboard_url else url,
        serve_url=_url(name, serve_url or (f"[{host}]" if ":" in host else host), default_port=8000),
        headers=headers,
        tls=_tls(name, extra) if url.startswith("https") else True,
    )


def _read_extra(name: str, text: str | None) -> dict[str, Any]:
    try:
        extra = parse_extra(text)
    except (ValueError, AttributeError):
        raise BadConfig(f'The extra of {name.lower()} must be a JSON object, such as {{"verify": true}}.') from None
    # Other providers share this connection type, so only a near miss is taken for a mistake.
    for key in extra.keys() - {*_KEYS, "trainjobs"}:
        if close := difflib.get_close_matches(key.lower(), [*_KEYS, "trainjobs"], n=1, cutoff=0.8):
            raise BadConfig(f"{name} has an unknown setting {key!r}. Did you mean {close[0]!r}?")
    if "workspace" in extra:
        raise BadConfig(f'{name} has "workspace" at the top of its extra. Use {{"trainjobs": {{"workspace": ...}}}}.')
    return extra


def _pairs(name: str, extra: dict[str, Any], key: str) -> dict[str, str]:
    given = extra.get(key) or {}
    try:
        pairs = json.loads(given.strip() or "{}") if isinstance(given, str) else given
        return {label.strip(): str(value).strip() for label, value in pairs.items()}
    except (ValueError, AttributeError):
        raise BadConfig(f'{name} must give {key} as a JSON object, such as {{"Name": "value"}}.') from None


def _url(
    name: str, address: str, scheme: str | None = None, port: Any = None, default_port: int = DASHBOARD_PORT
) -> str:
    bare = not has_scheme(address)
    try:
        parts = urlsplit(f"{(scheme or 'http').rstrip(':/')}://{address}" if bare else address)
        fallback = default_port if bare and parts.scheme == "http" else None
        port = parts.port or (int(port) if port else fallback)
        valid = parts.hostname and parts.scheme in ("http", "https") and not re.search(r"[\s@]", parts.netloc)
    except ValueError:
        valid = False
    if not valid:
        raise BadConfig(
            f"{name} has no usable address. Give a host and port, with the scheme http or https, or a URL such as "
            "http://ray-head:8265. A token goes in the password."
        )
    netloc = parts.netloc if parts.port or not port else f"{parts.netloc.rstrip(':')}:{port}"
    return f"{parts.scheme}://{netloc}{parts.path.rstrip('/')}"


def _ask_plugin(
    name: str, address: str, headers: dict[str, str], cookies: dict[str, str]
) -> tuple[str, dict[str, str], dict[str, str]]:
    plugin = scheme_of(address)
    try:
        from ray.dashboard.modules.dashboard_sdk import parse_cluster_info

        found = parse_cluster_info(address, cookies=cookies, headers=headers)
    except Exception as error:
        rest = address.partition("://")[2]  # a plugin may take a token anywhere in it
        reason = Redactor(rest, parse_qs(rest.partition("?")[2]), headers, cookies).text(str(error))
        raise BadConfig(
            f"{name} has a {plugin}:// address, which Ray's client could not resolve: {reason}\n"
            f"Install ray[default] and {plugin} on the workers and the triggerer, and sign in as {plugin} requires. "
            "Or give the dashboard's http(s) URL."
        ) from None
    return found.address, dict(found.headers or {}), dict(found.cookies or {})


def _tls(name: str, extra: dict[str, Any]) -> ssl.SSLContext:
    verify, authority = parse_text(extra.get("verify")) or "true", parse_text(extra.get("ca_file"))
    if "/" in verify:  # as in Ray's own client
        verify, authority = "true", verify
    try:
        is_folder = authority is not None and Path(authority).is_dir()
        context = ssl.create_default_context(
            cafile=None if is_folder else authority, capath=authority if is_folder else None
        )
        if certificate := parse_text(extra.get("client_cert")):
            context.load_cert_chain(certificate, parse_text(extra.get("client_key")), password="")
    except OSError as error:
        raise BadConfig(
            f"{name} names a certificate that cannot be loaded ({error}). "
            "ca_file, client_cert and client_key are paths of PEM files on the workers and the triggerer."
        ) from None
    if not parse_flag("verify", verify):
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    return context
