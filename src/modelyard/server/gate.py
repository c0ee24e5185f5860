"""The gate in front of every route: who is calling, and how much they may send.

Plain ASGI, because Starlette's `BaseHTTPMiddleware` hides a client's leaving.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.access.keys import Keyring
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.keys import Role
from modelyard.domain.release import MAX_BODY_BYTES
from modelyard.domain.text import size
from modelyard.server.errors import error_response

_OPEN_PATHS = ("/healthz", "/readyz")


class Gate:
    def __init__(self, app: ASGIApp, keyring: Keyring) -> None:
        self._app, self._keyring = app, keyring

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _OPEN_PATHS:
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            scheme, _, key = headers.get("authorization", "").partition(" ")
            caller = await self._keyring.identify(key.strip() if scheme.lower() == "bearer" else "")
            if scope["path"].startswith("/api/"):
                caller.require(Role.SUBMITTER)
            _require_within_limit(int(headers.get("content-length", 0)))
            if "transfer-encoding" in headers:
                receive = await _buffered(receive)
        except ModelyardError as error:
            if exchange := scope.get("exchange"):
                exchange.error = error.code
            return await error_response(error, scope["path"])(scope, receive, send)
        scope["user"] = caller
        return await self._app(scope, receive, send)


async def _buffered(receive: Receive) -> Receive:
    """A body of no stated length is read here, to hold it to the limit too."""
    messages = [await receive()]
    length = 0
    while True:
        _require_within_limit(length := length + len(messages[-1].get("body", b"")))
        if not messages[-1].get("more_body"):
            break
        messages.append(await receive())
    messages.reverse()

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return replay


def _require_within_limit(length: int) -> None:
    if length > MAX_BODY_BYTES:
        raise ModelyardError(
            Code.TOO_LARGE,
            f"The request is over the limit of {size(MAX_BODY_BYTES)}.",
            "Send less.",
        )
