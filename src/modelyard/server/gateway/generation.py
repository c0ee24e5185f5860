"""`/v1/models`, and the text generation routes of every API dialect."""

from collections.abc import Awaitable, Callable

from fastapi import APIRouter, Request, Response

from modelyard.core.lanes import run_in_lane
from modelyard.schemas.arena import CAPTURE_HEADER
from modelyard.server.bodies import is_small_body, read_body
from modelyard.server.gateway.admission import USER_HEADER, admit, takes
from modelyard.server.gateway.responses import GenerationResponse
from modelyard.server.parameters import services_of
from modelyard.serving.protocol.base import Json, TextApiRequest, truncation_field
from modelyard.serving.protocol.openai import ChatRequest
from modelyard.serving.protocol.registry import REQUESTS, TOKEN_COUNTS, dialect_of
from modelyard.serving.router import Route, not_serving
from modelyard.serving.text_endpoint import TextEndpoint, TextRequest


def build_router() -> APIRouter:
    router = APIRouter()
    for path, kind in REQUESTS.items():
        if issubclass(kind, TextApiRequest):
            router.post(path, name=kind.operation, openapi_extra=takes(kind))(_handler(kind))
    for path, kind in TOKEN_COUNTS.items():
        router.post(path, name=kind.operation, openapi_extra=takes(kind))(_counter(kind))
    router.post("/v1/chat/completions/render", openapi_extra=takes(ChatRequest))(render_chat)
    router.get("/v1/models")(list_callable_models)
    router.get("/v1/models/{name}")(show_callable_model)
    return router


def _handler(kind: type[TextApiRequest]) -> Callable[[Request], Awaitable[Response]]:
    async def generate(request: Request) -> Response:
        body, record = await read_body(request, kind), request.scope["record"]
        route, endpoint, neutral = await _admit(request, body)
        prepared = await endpoint.prepare_request(neutral)
        renderer, deltas = body.renderer(record.reply_id, prepared), endpoint.execute(prepared)
        captures, messages = services_of(request).captures, prepared.prompts[0].messages
        if messages and captures.samples(route) and request.headers.get(CAPTURE_HEADER) != "off":
            user = body.user or request.headers.get(USER_HEADER)
            deltas = captures.record(deltas, route, record.reply_id, user, messages)
        return GenerationResponse(
            record,
            deltas,
            renderer,
            stream=prepared.options.streamed,
            slow_client_seconds=services_of(request).settings.slow_client_seconds,
        )

    return generate


def _counter(kind: type[TextApiRequest]) -> Callable[[Request], Awaitable[Json]]:
    async def count_tokens(request: Request) -> Json:
        body = await read_body(request, kind)
        _, endpoint, neutral = await _admit(request, body, runs_model=False)
        return {"input_tokens": len(await endpoint.prompt_ids(neutral))}

    return count_tokens


async def _admit(
    request: Request, body: TextApiRequest, *, runs_model: bool = True
) -> tuple[Route, TextEndpoint, TextRequest]:
    route = await admit(request, body.model, body.user, runs_model=runs_model)
    endpoint = await services_of(request).router.endpoint(route, TextEndpoint)
    is_small = is_small_body(await request.body())
    neutral = body.to_neutral() if is_small else await run_in_lane("body", body.to_neutral)
    return route, endpoint, neutral


async def render_chat(request: Request) -> Json:
    """Return the exact prompt that this request to `/v1/chat/completions` would give the engine."""
    body = await read_body(request, ChatRequest)
    _, endpoint, neutral = await _admit(request, body, runs_model=False)
    (prompt,) = (await endpoint.prepare_request(neutral)).prompts
    text = await endpoint.render_prompt(prompt)
    return {"prompt": text, "token_ids": prompt.ids, **truncation_field([prompt])}


async def list_callable_models(request: Request) -> Json:
    routes = await services_of(request).router.routes(request.user)
    models = [_describe(request, name, routes[name]) for name in sorted(routes)]
    return {"object": "list", "data": models}


async def show_callable_model(name: str, request: Request) -> Json:
    if name not in (routes := await services_of(request).router.routes(request.user)):
        raise not_serving(name, routes)
    return _describe(request, name, routes[name])


def _describe(request: Request, name: str, route: Route) -> Json:
    model = {
        "id": name,
        "object": "model",
        "created": int(route.created_at.timestamp()),
        "owned_by": "modelyard",
        "release": route.release,
        "task": route.task,
        "max_model_len": route.launch.context or None,
    }
    dialect = dialect_of(request.scope["path"], request.headers)
    return dialect.describe_model(model) if dialect else model
