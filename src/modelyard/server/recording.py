"""Records each inference request in metrics, quotas, traces and the access log, however it ends."""

import time
from contextlib import ExitStack
from dataclasses import dataclass, field
from datetime import UTC, datetime
from typing import Any

from opentelemetry.trace import Span, StatusCode, format_span_id, format_trace_id
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from modelyard.access.quota import Quotas
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.keys import Usage
from modelyard.schemas.tasks import INFERENCE_PREFIXES
from modelyard.server.access_log import AccessLog
from modelyard.server.metrics import Metrics
from modelyard.server.tracing import Tracing
from modelyard.serving.protocol.fields import UNKNOWN_FIELDS_HEADER
from modelyard.serving.traffic import RequestOutcome

RELEASE_HEADER, REPLY_HEADER = "x-modelyard-release", "x-modelyard-reply"
# Like a 5xx, these count against a release, because another release might have succeeded.
_RELEASE_FAULTS = (Code.OVERLOADED.text, Code.CONTEXT_EXCEEDED.text)


@dataclass
class RequestRecord:
    """What is known about one request. Routes fill it in through `scope["record"]`."""

    release: str = ""
    reply_id: str = ""
    unknown_fields: str = ""
    error: str | None = None
    status: int | None = None
    outcome: str = "client_left"
    arrived_at: float = field(default_factory=time.perf_counter)
    first_token_seconds: float | None = None
    prompt_tokens: int = 0
    completion_tokens: int = 0
    on_exit: ExitStack = field(default_factory=ExitStack)  # closed when the request ends
    body: bytes = b""  # only if prompts are logged

    def set_usage(self, prompt_tokens: int, completion_tokens: int) -> None:
        """Update the token counts. The first call also sets the time to first token."""
        if self.first_token_seconds is None:
            self.first_token_seconds = time.perf_counter() - self.arrived_at
        self.prompt_tokens, self.completion_tokens = prompt_tokens, completion_tokens

    @property
    def failed(self) -> bool:
        """Whether it ended in an error that counts against the release, and not the caller."""
        if self.outcome == "ok":
            return False
        return (
            ModelyardError(self.outcome, "").http_status >= 500 or self.outcome in _RELEASE_FAULTS
        )

    def canary_outcomes(self) -> list[RequestOutcome]:
        """Return the outcome for a canary comparison, or none if the caller was at fault.

        A disconnect is not a failure, but the time that the client waited counts as latency.
        """
        if not self.failed and self.outcome not in ("ok", "client_left"):
            return []
        seconds = time.perf_counter() - self.arrived_at
        return [RequestOutcome(self.failed, seconds, self.completion_tokens)]


@dataclass
class RecordingMiddleware:
    """ASGI middleware that records every request to an inference route."""

    app: ASGIApp
    quotas: Quotas
    metrics: Metrics
    tracing: Tracing
    log: AccessLog | None
    log_prompts: bool

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http" or not scope["path"].startswith(INFERENCE_PREFIXES):
            return await self.app(scope, receive, send)
        record = scope["record"] = RequestRecord()
        log_body = self.log_prompts and scope["path"] != "/v1/files"

        async def receive_and_record() -> Message:
            message = await receive()
            record.body += message.get("body", b"")
            return message

        async def record_and_send(message: Message) -> None:
            if message["type"] == "http.response.start":
                record.status = message["status"]
                added = {
                    "x-request-id": _trace_id(span),
                    RELEASE_HEADER: record.release,
                    REPLY_HEADER: record.reply_id,
                    UNKNOWN_FIELDS_HEADER: record.unknown_fields,
                }
                raw = [(name.encode(), text.encode()) for name, text in added.items() if text]
                message["headers"] = [*message["headers"], *raw]
            elif not message.get("more_body"):
                record.outcome = record.error or "ok"
            await send(message)

        headers = {
            k.decode(): v.decode("latin-1") for k, v in scope["headers"] if k[:5] == b"trace"
        }
        with self.tracing.span(scope["method"], headers) as span, record.on_exit:
            try:
                return await self.app(
                    scope, receive_and_record if log_body else receive, record_and_send
                )
            except Exception:
                record.status, record.outcome = record.status or 500, "internal_error"
                raise
            finally:
                seconds = time.perf_counter() - record.arrived_at
                self._update_counters(scope, record, seconds)
                _annotate_span(span, scope, record)
                if self.log:
                    self.log.write(_access_line(span, scope, record, seconds))

    def _update_counters(self, scope: Scope, record: RequestRecord, seconds: float) -> None:
        if record.release:  # only real releases become labels, which bounds their cardinality
            self.metrics.record_outcome(record.release, record.outcome)
        if record.first_token_seconds is not None:
            usage = Usage(
                requests=1,
                prompt_tokens=record.prompt_tokens,
                completion_tokens=record.completion_tokens,
            )
            self.metrics.record_usage(record.release, usage, record.first_token_seconds, seconds)
            self.quotas.count(scope["user"], usage)


def _trace_id(span: Span) -> str:
    return format_trace_id(span.get_span_context().trace_id)


def _annotate_span(span: Span, scope: Scope, record: RequestRecord) -> None:
    """Name the span and set its attributes, following OpenTelemetry's semantic conventions."""
    if route := scope.get("route"):
        span.update_name(f"{scope['method']} {route.path}")
    span.set_attributes(
        {
            "http.response.status_code": record.status or 0,
            "gen_ai.response.model": record.release,
            "gen_ai.usage.input_tokens": record.prompt_tokens,
            "gen_ai.usage.output_tokens": record.completion_tokens,
        }
    )
    if record.outcome != "ok":
        span.set_attribute("error.type", record.outcome)
        if not 400 <= (record.status or 400) < 500:  # a client error is not a server error
            span.set_status(StatusCode.ERROR)


def _access_line(span: Span, scope: Scope, record: RequestRecord, seconds: float) -> dict[str, Any]:
    first_token = record.first_token_seconds
    fields = {
        "at": datetime.now(UTC),
        "method": scope["method"],
        "path": scope["path"][:200],
        "status": record.status,
        "outcome": record.outcome,
        "key": scope["user"].name if "user" in scope else None,
        "release": record.release or None,
        "seconds": round(seconds, 4),
        "first_token_seconds": first_token and round(first_token, 4),
        "prompt_tokens": record.prompt_tokens or None,
        "completion_tokens": record.completion_tokens or None,
        "trace_id": _trace_id(span),
        "span_id": format_span_id(span.get_span_context().span_id),
        "request": record.body.decode(errors="replace") or None,
    }
    return {name: value for name, value in fields.items() if value is not None}
