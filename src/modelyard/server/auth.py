"""Middleware in front of every route: authentication, role checks and body size limits.

It is plain ASGI, because Starlette's `BaseHTTPMiddleware` hides client disconnects.
"""

from starlette.datastructures import Headers
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import lane_owner
from modelyard.core.text import format_bytes
from modelyard.pipeline.services import Services
from modelyard.schemas.batches import FILE_LIMITS, MAX_FILE_BYTES
from modelyard.schemas.evals import MAX_EVAL_BYTES
from modelyard.schemas.keys import Caller, Role
from modelyard.schemas.release import MAX_BODY_BYTES
from modelyard.schemas.workers import MAX_REPORT_BYTES
from modelyard.server.errors import error_response
from modelyard.server.web import cookies
from modelyard.serving.protocol.registry import dialect_of

_PUBLIC_PATHS = ("/healthz", "/readyz")
# The minimum role for each path prefix. The first match applies, and a route may require more.
_ROLES = (
    ("/v1/", Role.INFERENCE),
    ("/api/arena/battles", Role.VOTER),
    ("/api/arena/feedback", Role.INFERENCE),
    ("/api/batches/", Role.INFERENCE),
    ("/api/work/", Role.WORKER),
    ("/api/", Role.SUBMITTER),
    ("/ui/static/", None),
    ("/ui/sign-", None),
    ("/ui/vote", Role.VOTER),
    ("/ui/playground", Role.INFERENCE),
    ("/ui/batches", Role.INFERENCE),
    ("/ui/", Role.SUBMITTER),
)
# An eval file grows a little when it is sent as JSON.
_BODY_LIMITS = (
    ("/api/work/", MAX_REPORT_BYTES),
    ("/api/eval-files", MAX_EVAL_BYTES * 5 // 4),
    ("/ui/new", MAX_EVAL_BYTES + MAX_BODY_BYTES),
)
_UPLOAD_PATHS = ("/v1/files", "/ui/batches")  # Each enforces its limit while it streams to disk.
_FORM_OVERHEAD_BYTES = 20_000
_REDIRECT_PATHS = ("/", "/ui", "/favicon.ico")


def _minimum_role(path: str) -> Role | None:
    if path in _REDIRECT_PATHS:
        return None
    return next((role for prefix, role in _ROLES if path.startswith(prefix)), Role.INFERENCE)


class AuthMiddleware:
    def __init__(self, app: ASGIApp, services: Services) -> None:
        self._app, self._services = app, services

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or scope["path"] in _PUBLIC_PATHS:
            return await self._app(scope, receive, send)
        try:
            headers = Headers(scope=scope)
            if role := _minimum_role(scope["path"]):
                scope["user"] = caller = await self._authenticate(scope, headers)
                caller.require(role)
                lane_owner.set(caller.name)
            _require_within_limit(int(headers.get("content-length", 0)), scope["path"])
            if "transfer-encoding" in headers and scope["path"] not in _UPLOAD_PATHS:
                receive = await _buffer_body(receive, scope["path"])
        except ModelyardError as error:
            return await error_response(error, scope)(scope, receive, send)
        return await self._app(scope, receive, send)

    async def _authenticate(self, scope: Scope, headers: Headers) -> Caller:
        scheme, _, key = headers.get("authorization", "").partition(" ")
        key = key.strip() if scheme.lower() == "bearer" else ""
        if not key and (kind := dialect_of(scope["path"], headers)) and kind.api_key_header:
            key = headers.get(kind.api_key_header, "")
        if not key and (caller := await cookies.caller_of(self._services, scope)):
            scope["is_from_page"] = True
            return caller
        return await self._services.keyring.identify(key)


async def _buffer_body(receive: Receive, path: str) -> Receive:
    """Read a chunked body, enforcing the size limit, and return a `receive` that replays it."""
    messages = [await receive()]
    length = 0
    while True:
        _require_within_limit(length := length + len(messages[-1].get("body", b"")), path)
        if not messages[-1].get("more_body"):
            break
        messages.append(await receive())
    messages.reverse()

    async def replay() -> Message:
        return messages.pop() if messages else await receive()

    return replay


def _require_within_limit(length: int, path: str) -> None:
    limit = next((n for prefix, n in _BODY_LIMITS if path.startswith(prefix)), MAX_BODY_BYTES)
    if path in _UPLOAD_PATHS:
        if length > MAX_FILE_BYTES + _FORM_OVERHEAD_BYTES:
            raise ModelyardError(Code.TOO_LARGE, FILE_LIMITS, "Split the file.")
    elif length > limit:
        raise ModelyardError(
            Code.TOO_LARGE,
            f"The request is over the limit of {format_bytes(limit)}.",
            "Send a smaller request.",
        )
