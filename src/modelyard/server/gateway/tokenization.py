"""The routes that tokenize and detokenize. They need no replica."""

from functools import partial

from fastapi import APIRouter, Request, Response

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.server.bodies import json_response, read_body
from modelyard.server.gateway.admission import admit, takes
from modelyard.server.parameters import services_of
from modelyard.serving.encoder import EncoderEndpoint
from modelyard.serving.protocol.tokenization import DetokenizeRequest, TokenizeRequest
from modelyard.serving.router import Route
from modelyard.serving.text_endpoint import TextEndpoint

router = APIRouter()


@router.post("/tokenize", openapi_extra=takes(TokenizeRequest))
async def tokenize(request: Request) -> Response:
    body = await read_body(request, TokenizeRequest)
    route = await admit(request, body.model, body.user, runs_model=False)
    tokenizer = (await _reads_text(request, route)).tokenizer
    if body.messages:
        endpoint = await services_of(request).router.endpoint(route, TextEndpoint)
        ids = await endpoint.prompt_ids(await run_in_lane("body", body.to_chat))
    else:
        ids = await run_in_lane("tokenize", body.encode_prompt, tokenizer)
    return await json_response(partial(body.render, ids, tokenizer, route.launch.context), len(ids))


@router.post("/detokenize", openapi_extra=takes(DetokenizeRequest))
async def detokenize(request: Request) -> Response:
    body = await read_body(request, DetokenizeRequest)
    endpoint = await _reads_text(
        request, await admit(request, body.model, body.user, runs_model=False)
    )
    text = await run_in_lane("tokenize", body.decode, endpoint.tokenizer)
    return await json_response(lambda: {"prompt": text})


async def _reads_text(request: Request, route: Route) -> TextEndpoint | EncoderEndpoint:
    endpoint = await services_of(request).router.cached_endpoint(route)
    if not isinstance(endpoint, TextEndpoint | EncoderEndpoint):
        message = f"The task of {route.release} is {route.task}, so it has no tokenizer."
        raise ModelyardError(Code.UNSUPPORTED, message, "Name a model that reads text.")
    return endpoint
