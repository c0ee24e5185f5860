"""The typical request for each task, which the timed checks send."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Iterable, Sequence
from contextlib import aclosing
from functools import partial
from itertools import cycle
from typing import Any, NamedTuple, TypeVar

from modelyard.checks.images import built_in_images
from modelyard.checks.prompts import ledger, timed_prompt
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.validation import parse
from modelyard.schemas.generation import Delta, Options, Sampling
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import CUSTOM, GENERATING, Task
from modelyard.serving.encoder import BaseEncoderEndpoint, EncoderEndpoint
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.flow import FlowEndpoint
from modelyard.serving.tensors import Inference, TensorEndpoint
from modelyard.serving.text_endpoint import TextEndpoint

T = TypeVar("T")

INPUT_TOKENS, OUTPUT_TOKENS = 1000, 64
DEFAULT_TOKENS = INPUT_TOKENS, OUTPUT_TOKENS
ENCODER_TOKENS = 128


class Timing(NamedTuple):
    seconds: float
    first_token_seconds: float | None = None
    input_tokens: int = 0
    output_tokens: int = 0


TimedRequest = Callable[[], Awaitable[Timing]]


def lacks_samples(task: Task, spec: Spec) -> bool:
    """Return whether the task needs sample requests from the spec, and the spec has none."""
    return task in CUSTOM and not spec.samples


def context_needed(task: Task, input_tokens: int) -> int:
    """Return the context in which a typical request with so many input tokens is sent whole."""
    if task in GENERATING:
        return input_tokens + OUTPUT_TOKENS + 1
    return 2 * min(input_tokens, ENCODER_TOKENS)


def typical_request(
    endpoint: Endpoint,
    samples: Sequence[Any] = (),
    tokens: tuple[int, int] = DEFAULT_TOKENS,
) -> TimedRequest:
    """Return a function that sends the endpoint one request, and times it."""
    if isinstance(endpoint, TextEndpoint):
        return partial(_generate, endpoint, *tokens)
    if isinstance(endpoint, EncoderEndpoint):
        return partial(_encode, endpoint)
    if isinstance(endpoint, BaseEncoderEndpoint):
        return partial(_classify_image, endpoint)
    bodies = cycle(samples)
    return lambda: _send(endpoint, next(bodies))


async def _generate(endpoint: TextEndpoint, input_tokens: int, output_tokens: int) -> Timing:
    max_prompt_tokens = endpoint.launch.context - output_tokens - 1
    length = min(input_tokens, endpoint.max_input_tokens, max_prompt_tokens)
    prompt = await asyncio.to_thread(timed_prompt, endpoint, length)
    sampling = Sampling(max_tokens=output_tokens, stop=[])
    # A reply that is forced past its end often loops, which speculation would decode too quickly.
    options = Options(sampling, ignore_eos=True, streamed=False, speculative=False)
    started, first_token, reply = time.perf_counter(), None, Delta(0)
    prepared = await endpoint.prepare(prompt)
    async with aclosing(endpoint.stream(prepared, options)) as deltas:
        async for delta in deltas:
            first_token = first_token or time.perf_counter() - started
            reply.extend(delta)
    seconds = time.perf_counter() - started
    if not prepared.ids:  # The endpoint takes text, so only it can count or control the tokens.
        if not (reply.text or reply.reasoning):
            raise ModelyardError(
                Code.ENGINE_FAILED, "The reply was empty.", "See the server's log."
            )
        return Timing(seconds, first_token, reply.read or length, reply.count)
    if reply.count != (expected := output_tokens * endpoint.generation.best_of):
        message = f"The reply had {reply.count} tokens, not {expected}."
        raise ModelyardError(Code.ENGINE_FAILED, message, "See `modelyard logs`.")
    return Timing(seconds, first_token, len(prepared.ids), output_tokens)


async def _encode(encoder: EncoderEndpoint) -> Timing:
    tokens = min(ENCODER_TOKENS, encoder.launch.context // 2)
    text = encoder.rows.head(" ".join(ledger(tokens, secrets.randbits(64))), tokens)
    started = time.perf_counter()
    if encoder.encoding.task == "entities":
        tokens = (await encoder.entities([text])).tokens
    elif encoder.encoding.task == "rerank":
        tokens = (await encoder.score([{"role": "user", "content": "Who?"}], [text])).tokens
    else:
        tokens = (await encoder.read([text])).tokens
    return Timing(time.perf_counter() - started, input_tokens=tokens)


async def _classify_image(classifier: BaseEncoderEndpoint) -> Timing:
    """Time a JPEG of 640 by 480 pixels, with its decoding."""
    images = await asyncio.to_thread(built_in_images)
    started = time.perf_counter()
    await classifier.read([images["landscape"]])
    return Timing(time.perf_counter() - started)


async def _send(endpoint: FlowEndpoint | TensorEndpoint, body: Any) -> Timing:
    started = time.perf_counter()
    await (
        endpoint.answer(body)
        if isinstance(endpoint, FlowEndpoint)
        else endpoint.infer(parse(Inference, body))
    )
    return Timing(time.perf_counter() - started)


async def gather_or_cancel(work: Iterable[Awaitable[T]]) -> list[T]:
    """Run like `asyncio.gather`, but cancel the other tasks when one fails."""
    tasks = [asyncio.ensure_future(each) for each in work]
    try:
        return await asyncio.gather(*tasks)
    finally:
        for task in tasks:
            task.cancel()
