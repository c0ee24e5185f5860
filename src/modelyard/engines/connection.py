"""HTTP calls to a replica. A failed connection is reported as an engine failure."""

import json
import socket
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Self

import aiohttp
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator
from pydantic_core import to_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.launch import Address

TRACE_CONTEXT = TraceContextTextMapPropagator()
_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=5)
_KEEPALIVE = {"TCP_KEEPIDLE": 10, "TCP_KEEPINTVL": 5, "TCP_KEEPCNT": 3}


def new_session(socket_file: Path | None = None) -> aiohttp.ClientSession:
    """Create an HTTP session. With `socket_file`, every call uses that socket whatever its URL."""
    return aiohttp.ClientSession(
        connector=aiohttp.UnixConnector(str(socket_file), limit=0)
        if socket_file
        else aiohttp.TCPConnector(limit=0, socket_factory=_keepalive_socket),
        timeout=aiohttp.ClientTimeout(total=None, sock_connect=30),
        cookie_jar=aiohttp.DummyCookieJar(),
        skip_auto_headers=("Accept", "Accept-Encoding", "User-Agent"),
    )


def _keepalive_socket(address: Any) -> socket.socket:
    """Create a socket with TCP keepalive, so that a request to a dead machine does not hang."""
    sock = socket.socket(*address[:3])
    sock.setsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE, 1)
    for name, value in _KEEPALIVE.items():
        if hasattr(socket, name):
            sock.setsockopt(socket.IPPROTO_TCP, getattr(socket, name), value)
    return sock


def engine_failed(problem: str) -> ModelyardError:
    return ModelyardError(
        Code.ENGINE_FAILED,
        f"The engine {problem}.",
        "Try again; `modelyard logs` may have details.",
    )


class EventStreamParser:
    """An incremental parser for server-sent events that each have one `data:` line.

    A line can exceed aiohttp's default limit. `readline(max_line_length=...)` would allow that,
    but is slower than splitting each chunk, and this runs for every token.
    """

    def __init__(self) -> None:
        self._partial_line = b""

    def feed(self, chunk: bytes) -> list[bytes]:
        """Return the data of the events that `chunk` completes, skipping empty ones and [DONE]."""
        *lines, self._partial_line = (self._partial_line + chunk).split(b"\n")
        return [
            data
            for line in lines
            if line.startswith(b"data:") and (data := line[5:].strip()) and data != b"[DONE]"
        ]


class ReplicaConnection:
    def __init__(self, address: Address, session: aiohttp.ClientSession) -> None:
        self._url, self._session = address.url, session
        self._headers = {
            "Authorization": f"Bearer {address.key}",
            "Content-Type": "application/json",
        }

    def once_each(self) -> Self:
        """Disable connection reuse, for an engine that cannot serve two calls on one socket."""
        self._headers["Connection"] = "close"
        return self

    async def is_up(self) -> bool:
        try:
            async with self._session.get(
                f"{self._url}/health", headers=self._headers, timeout=_HEALTH_TIMEOUT
            ) as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def call(self, path: str, body: Any) -> Any:
        async with self._post(path, body) as response:
            return json.loads(await response.read())

    async def events(self, path: str, body: Any) -> AsyncGenerator[Any, None]:
        """Yield the JSON of each server-sent event, and raise at one that reports an error."""
        async with self._post(path, body) as response:
            parser = EventStreamParser()
            async for chunk in response.content.iter_any():
                for data in parser.feed(chunk):
                    event = json.loads(data)
                    if "error" in event:
                        raise _parse_error(event)
                    yield event

    @asynccontextmanager
    async def _post(self, path: str, body: Any) -> AsyncIterator[aiohttp.ClientResponse]:
        headers = dict(self._headers)
        TRACE_CONTEXT.inject(headers)
        try:
            async with self._session.post(
                self._url + path, data=to_json(body), headers=headers
            ) as response:
                if response.status != 200:
                    raise _error_of(response.status, await response.read())
                yield response
        except (aiohttp.ClientError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise engine_failed(f"stopped answering ({type(error).__name__})") from None


def _error_of(status: int, body: bytes) -> ModelyardError:
    try:
        return _parse_error(json.loads(body))
    except ValueError:
        return engine_failed(f"returned a {status} that is not JSON")


def _parse_error(body: Any) -> ModelyardError:
    error = body.get("error") or {}
    if isinstance(error, str):
        error = {"message": error}
    if "hint" in error:  # only our own replica servers send a hint
        return ModelyardError.from_json(error)
    message = str(error.get("message", "no reason given")).rstrip(".")
    if error.get("code") == 400:
        return ModelyardError(
            Code.INVALID_REQUEST,
            f"The engine rejected the request: {message}.",
            "Change the request.",
        )
    return engine_failed(f"failed: {message}")
