"""The routes of encoders and flows."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any

from fastapi import APIRouter, Request, Response
from pydantic import RootModel

from modelyard.core.errors import Code, ModelyardError
from modelyard.server.bodies import json_response, read_body
from modelyard.server.gateway.admission import admit, record_prompt_tokens, takes
from modelyard.server.gateway.responses import unless_disconnected
from modelyard.server.parameters import services_of
from modelyard.serving.encoder import BaseEncoderEndpoint, Results
from modelyard.serving.flow import FlowEndpoint
from modelyard.serving.protocol.encoding import EncoderRequest
from modelyard.serving.protocol.registry import REQUESTS


class FlowRequest(RootModel[Any]):
    """Any JSON value that the flow accepts."""


def build_router() -> APIRouter:
    router = APIRouter()
    for path, kind in REQUESTS.items():
        if issubclass(kind, EncoderRequest):
            router.post(path, name=kind.operation, openapi_extra=takes(kind))(_handler(kind))
    router.post("/v1/flows/{model}", openapi_extra=takes(FlowRequest))(run_flow)
    return router


def _handler(kind: type[EncoderRequest]) -> Callable[[Request], Awaitable[Response]]:
    async def encode(request: Request) -> Response:
        body = await read_body(request, kind)
        route = await admit(request, body.model, body.user)
        encoder = await services_of(request).router.endpoint(route, BaseEncoderEndpoint, kind.task)
        results = await unless_disconnected(request.receive, _run(encoder, body))
        render = partial(body.render, results, encoder.encoding)
        response = await json_response(render, sum(map(len, results.items)))
        record_prompt_tokens(request, results.tokens)
        return response

    return encode


async def _run(encoder: BaseEncoderEndpoint, body: EncoderRequest) -> Results[Any]:
    return await encoder.execute(await body.prepare(encoder))


async def run_flow(model: str, request: Request) -> Response:
    body = await read_body(request, FlowRequest)
    flow = await services_of(request).router.endpoint(await admit(request, model), FlowEndpoint)
    if request.user.is_ephemeral:  # the caller is a flow; rejecting it rules out cycles
        raise ModelyardError(Code.FORBIDDEN, "A flow cannot call a flow.", "Call its models.")
    result = await unless_disconnected(request.receive, flow.answer(body.root))
    record_prompt_tokens(request, 0)
    return await json_response(lambda: result)
