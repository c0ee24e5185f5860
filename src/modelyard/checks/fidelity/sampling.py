"""Samples replies from the engine, for the source checkpoint to score."""

import asyncio
import math
from collections.abc import Sequence
from dataclasses import dataclass

from modelyard.checks.prompts import long_prompt
from modelyard.checks.workloads import gather_or_cancel
from modelyard.core.progress import Meter
from modelyard.schemas.generation import Options, Prompt, Sampling
from modelyard.schemas.scoring import Sample
from modelyard.serving.text_endpoint import TextEndpoint

SHORT_REPLY, LONG_REPLY = 64, 160
_LONG_PROMPT = 900


@dataclass
class Draw:
    sample: Sample
    logprobs: list[float | None]  # The engine's, or None where it reported none.


async def draw_short(
    endpoint: TextEndpoint, prompts: Sequence[Prompt], first: int, tokens: int, meter: Meter
) -> list[Draw]:
    """Sample replies to the prompts in turn, from index `first`, until they total `tokens`."""
    slots = asyncio.Semaphore(max(endpoint.launch.slots - 1, 1))  # One is left for `draw_long`.

    async def draw(number: int) -> Draw:
        async with slots:
            return await _draw(endpoint, prompts[number % len(prompts)], SHORT_REPLY, number, meter)

    draws: list[Draw] = []
    max_draws = tokens // 8  # This bounds the requests to a model whose replies are tiny.
    while (missing := tokens - sum(len(d.logprobs) for d in draws)) > 0 and len(draws) < max_draws:
        start, count = first + len(draws), math.ceil(missing / SHORT_REPLY)
        draws += await gather_or_cancel(map(draw, range(start, start + count)))
    return draws


async def draw_long(
    endpoint: TextEndpoint, length: int, first: int, tokens: int, meter: Meter
) -> list[Draw]:
    """Sample replies to long prompts. Prefill is costly, so each continues past end tokens."""
    draws = []
    reply_tokens = _long_reply(endpoint)
    for number in range(first, first + -(-tokens // reply_tokens)):
        prompt = await asyncio.to_thread(long_prompt, endpoint, length, number)
        draw = await _draw(endpoint, prompt, reply_tokens, number, meter)
        while 0 < (done := len(draw.logprobs)) < reply_tokens:
            so_far = draw.sample.prompt + draw.sample.reply
            more = await _draw(endpoint, so_far, reply_tokens - done, number + 1000 * done, meter)
            if not more.logprobs:
                break
            draw.sample.reply += more.sample.reply
            draw.logprobs += more.logprobs
        draws.append(draw)
    return draws


def long_prompt_length(endpoint: TextEndpoint, sliding_window: int | None) -> int:
    """Return a length past the sliding window, since only then would a missing one show."""
    wanted = max(_LONG_PROMPT, (sliding_window or 0) + 256)
    return min(wanted, endpoint.launch.context - _long_reply(endpoint) - 2)


def _long_reply(endpoint: TextEndpoint) -> int:
    return min(LONG_REPLY, endpoint.launch.context // 3)


async def _draw(
    endpoint: TextEndpoint, prompt: Prompt | list[int], tokens: int, seed: int, meter: Meter
) -> Draw:
    """Sample at temperature 1 with no filters, which is the engine's own distribution."""
    sampling = Sampling(temperature=1, max_tokens=tokens, seed=seed)
    completion = await endpoint.complete(prompt, Options(sampling, logprobs=0, every_token=True))
    sampled = completion.replies[0].tokens
    meter.advance(len(sampled))
    sample = Sample(prompt=completion.prompt, reply=[token.id for token in sampled])
    return Draw(sample, [token.logprob for token in sampled])
