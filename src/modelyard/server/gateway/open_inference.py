"""The Open Inference Protocol over HTTP and JSON, for encoders and any ONNX model."""

import json
from typing import Any

import numpy as np
from fastapi import APIRouter, Request, Response

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.encoding import MAX_TEXTS, Signature, TensorKind
from modelyard.schemas.tasks import CLASSIFYING
from modelyard.server.bodies import json_response, read_body
from modelyard.server.gateway.admission import admit, record_prompt_tokens, takes
from modelyard.server.gateway.responses import unless_disconnected
from modelyard.server.parameters import services_of
from modelyard.serving.encoder import BaseEncoderEndpoint, EncoderEndpoint, Results
from modelyard.serving.protocol.base import Json
from modelyard.serving.router import Route
from modelyard.serving.tensors import Inference, TensorEndpoint

router = APIRouter(prefix="/v2")

_MODEL, _VERSION = "/models/{name}", "/models/{name}/versions/{version}"


def _signature(endpoint: BaseEncoderEndpoint | TensorEndpoint) -> Signature:
    if isinstance(endpoint, TensorEndpoint):
        return endpoint.signature

    def texts(name: str, count: int = -1) -> TensorKind:
        return TensorKind(name=name, datatype="BYTES", shape=[count])

    def floats(name: str, *shape: int) -> TensorKind:
        return TensorKind(name=name, datatype="FP32", shape=[-1, *shape])

    labelled = [texts("label"), floats("scores", len(endpoint.encoding.labels))]
    inputs, outputs = {
        "entities": ([texts("text")], [texts("entities")]),
        "classify": ([texts("text")], labelled),
        "classify_image": ([texts("image")], labelled),
        "rerank": ([texts("query", 1), texts("documents")], [floats("scores")]),
        "embed": ([texts("text")], [floats("embedding", -1)]),
    }[endpoint.encoding.task]
    return Signature(inputs=inputs, outputs=outputs)


def _release_ref(request: Request) -> str:
    name, version = request.path_params["name"], request.path_params.get("version")
    return f"{name}:v{version.removeprefix('v')}" if version else name


async def _endpoint(request: Request, route: Route) -> BaseEncoderEndpoint | TensorEndpoint:
    router = services_of(request).router
    if route.task == "tensor":
        return await router.endpoint(route, TensorEndpoint)
    return await router.endpoint(route, BaseEncoderEndpoint)


@router.get("")
@router.get("/", include_in_schema=False)
async def describe_protocol(request: Request) -> Json:
    return {"name": "modelyard", "version": request.app.version, "extensions": []}


@router.get("/health/live")
@router.get("/health/ready")
async def is_serving() -> Json:
    return {"live": True, "ready": True}


@router.get(f"{_MODEL}/ready")
@router.get(f"{_VERSION}/ready")
async def is_model_ready(name: str, request: Request) -> Json:
    """Report whether the model accepts requests. They wait if its replica is still starting."""
    route = await services_of(request).router.route(_release_ref(request), request.user)
    await _endpoint(request, route)
    return {"name": name, "ready": True}


@router.get(_MODEL)
@router.get(_VERSION)
async def describe_model(name: str, request: Request) -> Json:
    routes = services_of(request).router
    route = await routes.route(_release_ref(request), request.user)
    endpoint = await _endpoint(request, route)
    model = route.release.partition(":")[0]
    refs = (ref.partition(":v") for ref in await routes.routes(request.user))
    labels = endpoint.encoding.labels if isinstance(endpoint, BaseEncoderEndpoint) else []
    return {
        "name": model,
        "versions": [version for other, _, version in refs if other == model and version],
        "platform": "onnx_onnxv1",
        **_signature(endpoint).model_dump(),
        "properties": {"task": route.task} | ({"labels": json.dumps(labels)} if labels else {}),
    }


@router.post(f"{_MODEL}/infer", openapi_extra=takes(Inference))
@router.post(f"{_VERSION}/infer", openapi_extra=takes(Inference))
async def infer(name: str, request: Request) -> Response:
    if "inference-header-content-length" in request.headers:
        hint = "Send JSON. In Triton's client, set binary_data=False."
        raise ModelyardError(Code.UNSUPPORTED, "Binary tensor data is not supported.", hint)
    body = await read_body(request, Inference)
    endpoint = await _endpoint(request, route := await admit(request, _release_ref(request)))
    if isinstance(endpoint, TensorEndpoint):
        outputs = await unless_disconnected(request.receive, endpoint.infer(body))
        tokens = 0
    else:
        outputs, tokens = await unless_disconnected(request.receive, _run_encoder(endpoint, body))
    record_prompt_tokens(request, tokens)
    model, _, version = route.release.partition(":v")
    id = {"id": body.id} if body.id else {}
    content = {"model_name": model, "model_version": version, **id, "outputs": outputs}
    return await json_response(lambda: content, sum(len(each["data"]) for each in outputs))


async def _run_encoder(encoder: BaseEncoderEndpoint, body: Inference) -> tuple[list[Json], int]:
    signature, task = _signature(encoder), encoder.encoding.task
    requested = body.output_names(signature)
    inputs = {tensor.name: _flatten_texts(tensor.name, tensor.data) for tensor in body.inputs}
    results: Results[Any]
    if task == "entities":
        assert isinstance(encoder, EncoderEndpoint)
        results = await encoder.entities(inputs["text"])
        arrays = [
            np.array([json.dumps(item, ensure_ascii=False) for item in results.items], object)
        ]
    elif task == "rerank":
        assert isinstance(encoder, EncoderEndpoint)
        chat = [{"role": "user", "content": "\n".join(inputs["query"])}]
        results = await encoder.score(chat, inputs["documents"])
        arrays = [np.concatenate(results.items)]
    else:
        results = await encoder.read(inputs[signature.inputs[0].name])
        arrays = [np.stack(results.items)]
        if task in CLASSIFYING:
            arrays.insert(0, np.array(encoder.encoding.labels)[arrays[0].argmax(1)])
    truncated = {"parameters": {"truncated": sum(results.cut)}} if any(results.cut) else {}
    outputs = [
        dict(kind) | {"shape": array.shape, "data": array.ravel().tolist()} | truncated
        for kind, array in zip(signature.outputs, arrays, strict=True)
        if kind.name in requested
    ]
    return outputs, results.tokens


def _flatten_texts(name: str, data: list[Any]) -> list[str]:
    flat = [text for item in data for text in (item if isinstance(item, list) else [item])]
    if not 0 < len(flat) <= MAX_TEXTS or not all(isinstance(text, str) for text in flat):
        message = f"The input '{name}' takes from 1 to {MAX_TEXTS:,} strings."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Send them as its data.")
    return flat
