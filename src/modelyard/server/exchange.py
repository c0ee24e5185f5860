"""What became of each inference request, however it ended."""

import time
from dataclasses import dataclass, field

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.access.quota import Quotas
from modelyard.domain.keys import Usage
from modelyard.server.metrics import Metrics


@dataclass
class Exchange:
    """Filled in by the route as the request goes on."""

    release: str = ""
    error: str | None = None
    arrived: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0

    def generated(self, prompt_tokens: int, completion_tokens: int) -> None:
        if self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self.arrived
        self.prompt_tokens, self.completion_tokens = prompt_tokens, completion_tokens


class Recorder:
    def __init__(self, app: ASGIApp, quotas: Quotas, metrics: Metrics) -> None:
        self._app, self._quotas, self._metrics = app, quotas, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith("/v1/"):
            return await self._app(scope, receive, send)
        exchange = scope["exchange"] = Exchange()
        outcome = "client_left"

        async def sending(message: Message) -> None:
            nonlocal outcome
            if message["type"] == "http.response.body" and not message.get("more_body"):
                outcome = exchange.error or "ok"
            await send(message)

        try:
            return await self._app(scope, receive, sending)
        except Exception:
            outcome = "internal_error"
            raise
        finally:
            if exchange.release:  # never a name that a caller made up, so labels stay few
                self._record(scope, exchange, outcome)

    def _record(self, scope: Scope, exchange: Exchange, outcome: str) -> None:
        self._metrics.ended(exchange.release, outcome)
        if exchange.first_token_seconds is not None:
            usage = Usage(
                requests=1,
                prompt_tokens=exchange.prompt_tokens,
                completion_tokens=exchange.completion_tokens,
            )
            seconds = time.perf_counter() - exchange.arrived
            self._metrics.served(exchange.release, usage, exchange.first_token_seconds, seconds)
            self._quotas.count(scope["user"], usage)
