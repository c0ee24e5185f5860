"""HTTP calls to a replica. Whatever goes wrong with one is the engine's failure."""

import json
from collections.abc import AsyncGenerator, AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import aiohttp

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.launch import Address

_HEALTH_TIMEOUT = aiohttp.ClientTimeout(total=5)


def new_session() -> aiohttp.ClientSession:
    # llama.cpp drops a connection after a stream without saying so, and reusing one would race it.
    connector = aiohttp.TCPConnector(limit=0, force_close=True)
    return aiohttp.ClientSession(connector=connector, timeout=aiohttp.ClientTimeout(total=None))


def engine_failed(why: str) -> ModelyardError:
    return ModelyardError(
        Code.ENGINE_FAILED, f"The engine {why}.", "Try again; `modelyard logs` may say more."
    )


class Connection:
    def __init__(self, address: Address, session: aiohttp.ClientSession) -> None:
        self._url, self._session = address.url, session
        self._headers = {"Authorization": f"Bearer {address.key}"}

    async def is_up(self) -> bool:
        try:
            url = f"{self._url}/health"
            async with self._session.get(url, timeout=_HEALTH_TIMEOUT) as response:
                return response.status == 200
        except (aiohttp.ClientError, TimeoutError):
            return False

    async def call(self, path: str, body: dict[str, Any]) -> Any:
        async with self._post(path, body) as response:
            return json.loads(await response.read())

    async def events(self, path: str, body: dict[str, Any]) -> AsyncGenerator[Any, None]:
        """Server-sent events. Lines are split here, since one can outgrow aiohttp's limit."""
        async with self._post(path, body) as response:
            rest = b""
            async for chunk in response.content.iter_any():
                *lines, rest = (rest + chunk).split(b"\n")
                for line in lines:
                    if line.startswith(b"data: {"):
                        event = json.loads(line[6:])
                        if "error" in event:
                            raise _refusal(event)
                        yield event

    @asynccontextmanager
    async def _post(self, path: str, body: dict[str, Any]) -> AsyncIterator[aiohttp.ClientResponse]:
        try:
            async with self._session.post(
                self._url + path, json=body, headers=self._headers
            ) as response:
                if response.status != 200:
                    raise _refusal(json.loads(await response.read()))
                yield response
        except (aiohttp.ClientError, json.JSONDecodeError, UnicodeDecodeError) as error:
            raise engine_failed(f"stopped answering ({type(error).__name__})") from None


def _refusal(body: dict[str, Any]) -> ModelyardError:
    error = body.get("error") or {}
    message = str(error.get("message", "no reason given")).rstrip(".")
    if error.get("code") == 400:
        return ModelyardError(
            Code.INVALID_REQUEST, f"The engine refused the request: {message}.", "Change it."
        )
    return engine_failed(f"failed: {message}")
