"""Parses request bodies and encodes responses without holding up the event loop."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

from fastapi import Request, Response
from pydantic import BaseModel
from pydantic_core import to_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.isolation import OverLimitError, call_isolated
from modelyard.core.lanes import run_in_lane
from modelyard.core.validation import parse_json
from modelyard.serving.protocol.base import RequestBody

M = TypeVar("M", bound=BaseModel)

MAX_PARSE_SECONDS = 10
_MAX_INLINE_BYTES, _MAX_INLINE_VALUES = 256_000, 1000
# The parser holds the GIL, so a body with more values than this is parsed in another process.
_MAX_THREAD_VALUES = 20_000
_MAX_ITEMS_ENCODED_APART = 32


async def read_body(request: Request, model: type[M]) -> M:
    """Return the request's JSON body as a `model`, or raise a ModelyardError."""
    body, parse = await request.body(), getattr(model, "parse", partial(parse_json, model))
    if is_small_body(body):
        parsed: M = parse(body)
    else:
        parsed = await run_in_lane("body", _parse_large, parse, body)
    if isinstance(parsed, RequestBody) and (record := request.scope.get("record")):
        record.unknown_fields = parsed.unknown_fields
    return parsed


def is_small_body(body: bytes) -> bool:
    """Return whether a body is cheap enough to parse and translate on the event loop."""
    return len(body) <= _MAX_INLINE_BYTES and _count_values(body) <= _MAX_INLINE_VALUES


def _parse_large(parse: Callable[[bytes], M], body: bytes) -> M:
    if _count_values(body) <= _MAX_THREAD_VALUES:
        return parse(body)
    try:
        return call_isolated(MAX_PARSE_SECONDS, parse, body)
    except OverLimitError as limit:
        message = f"The request needs {limit} to parse."
        raise ModelyardError(Code.TOO_LARGE, message, "Send a smaller request.") from None


def _count_values(body: bytes) -> int:
    """Return about the most values that the JSON can have. Commas in strings count too."""
    return body.count(b",")


async def json_response(render: Callable[[], Any], values: int = 0) -> Response:
    """Return a response with the JSON of `render()`, which has about so many values."""
    if values <= _MAX_THREAD_VALUES // 4:
        content = to_json(render())
    else:
        content = await run_in_lane("response", lambda: _encode_in_pieces(render()))
    return Response(content, media_type="application/json")


def _encode_in_pieces(value: Any) -> bytes:
    """Encode as `to_json` does, but in many calls, between which other threads can run."""
    if isinstance(value, dict):
        members = (to_json(key) + b":" + _encode_in_pieces(each) for key, each in value.items())
        return b"{%b}" % b",".join(members)
    if isinstance(value, list) and value and isinstance(value[0], dict):
        encode = _encode_in_pieces if len(value) <= _MAX_ITEMS_ENCODED_APART else to_json
        return b"[%b]" % b",".join([encode(each) for each in value])
    return to_json(value)
