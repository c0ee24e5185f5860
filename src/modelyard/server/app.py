"""The ASGI application."""

import asyncio
from typing import Any

from fastapi import FastAPI, Request, Response
from fastapi.responses import PlainTextResponse
from prometheus_client import CONTENT_TYPE_LATEST
from pydantic.json_schema import models_json_schema
from sqlalchemy import select
from starlette.types import ASGIApp

from modelyard.pipeline.services import Services
from modelyard.schemas.keys import Role
from modelyard.schemas.release import ServerInfo
from modelyard.server.access_log import AccessLog
from modelyard.server.api import (
    arena,
    evals,
    exports,
    home,
    keys,
    models,
    regression,
    releases,
    work,
)
from modelyard.server.auth import AuthMiddleware
from modelyard.server.cors import InferenceCorsMiddleware
from modelyard.server.errors import handle_errors
from modelyard.server.gateway import (
    admission,
    batches,
    encoders,
    generation,
    moderations,
    open_inference,
    tokenization,
)
from modelyard.server.metrics import Metrics
from modelyard.server.recording import RecordingMiddleware
from modelyard.server.tracing import Tracing
from modelyard.server.web import pages

# FastAPI would otherwise export to any collector that OTEL_* variables happen to name.
_NO_TELEMETRY: Any = dict.fromkeys(
    ("tracing", "metrics", "logs", "operation_spans", "auto_configure"), False
)


class _App(FastAPI):
    def build_middleware_stack(self) -> ASGIApp:
        """Put CORS outermost, so that a page can read every error, even a 500."""
        stack, origins = super().build_middleware_stack(), self.state.services.settings.cors_origins
        return InferenceCorsMiddleware(stack, origins) if origins else stack

    def openapi(self) -> dict[str, Any]:
        document = super().openapi()
        _, bodies = models_json_schema(
            [(body, "validation") for body in dict.fromkeys(admission.BODIES)],
            ref_template="#/components/schemas/{model}",
        )
        document["components"]["schemas"] |= bodies["$defs"]
        document["components"]["securitySchemes"] = {"key": {"type": "http", "scheme": "bearer"}}
        return document | {"security": [{"key": []}]}


def create_app(
    services: Services, info: ServerInfo, tracing: Tracing, log: AccessLog | None
) -> FastAPI:
    # The documentation pages are off, because they load scripts from third-party servers.
    app = _App(
        title="Modelyard",
        version=info.version,
        docs_url=None,
        redoc_url=None,
        telemetry=_NO_TELEMETRY,
    )
    app.state.services, app.state.info = services, info
    app.state.installing, app.state.collecting = asyncio.Lock(), asyncio.Lock()
    dialects = generation.build_router(), encoders.build_router()
    for router in (*dialects, tokenization.router, moderations.router, open_inference.router):
        app.router.routes += router.routes  # `include_router` would match each request twice.
    for module in (batches, home, releases, exports, models, keys, arena, evals, work, regression):
        app.include_router(module.router)
    pages.add_to(app)
    app.add_middleware(AuthMiddleware, services=services)
    metrics, log_prompts = Metrics(services.replica_manager), services.settings.log_prompts
    app.add_middleware(RecordingMiddleware, services.quotas, metrics, tracing, log, log_prompts)
    handle_errors(app)

    @app.get("/metrics", response_class=PlainTextResponse)
    async def read_metrics(request: Request) -> Response:
        """Return Prometheus metrics. They name every release, so a submitter's key is required."""
        request.user.require(Role.SUBMITTER)
        return Response(metrics.page(), media_type=CONTENT_TYPE_LATEST)

    @app.get("/health")  # Load generators written for vLLM call this, with their key.
    @app.get("/healthz", openapi_extra={"security": []})
    async def is_alive() -> dict[str, str]:
        return {"status": "ok"}

    @app.get("/readyz", openapi_extra={"security": []})
    async def is_ready() -> dict[str, str]:
        """Check the database only, since requests wait for a replica that is still starting."""
        await services.database.read(lambda session: session.scalar(select(1)))
        return {"status": "ok"}

    return app
