"""Cross-origin resource sharing (CORS), for browser apps that call the inference routes."""

from collections.abc import Collection

from starlette.middleware.cors import CORSMiddleware
from starlette.types import ASGIApp, Receive, Scope, Send

from modelyard.schemas.tasks import INFERENCE_PREFIXES


class InferenceCorsMiddleware:
    """Lets pages from `origins` call the inference routes with an API key, and nothing else.

    Credentials are never allowed, so a browser does not let those pages use a session cookie.
    """

    def __init__(self, app: ASGIApp, origins: Collection[str]) -> None:
        self._app = app
        self._with_cors = CORSMiddleware(
            app,
            allow_origins=origins,
            allow_methods=("GET", "POST", "DELETE"),
            allow_headers=("*",),  # Each SDK sends headers of its own.
            expose_headers=("*",),
            allow_private_network=True,
        )

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_inference = scope["type"] == "http" and scope["path"].startswith(INFERENCE_PREFIXES)
        await (self._with_cors if is_inference else self._app)(scope, receive, send)
