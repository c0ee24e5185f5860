"""Times one candidate in the engine benchmark."""

import asyncio
import time

from modelyard.checks.prompts import timed_prompt
from modelyard.checks.workloads import INPUT_TOKENS, OUTPUT_TOKENS
from modelyard.schemas.engine_benchmark import Workload
from modelyard.schemas.generation import Options, Sampling
from modelyard.schemas.spec import Generation
from modelyard.serving.text_endpoint import TextEndpoint

_ROUNDS, _ENOUGH_SECONDS = 3, 1.5


def workload_of(generation: Generation, context: int) -> Workload:
    """Return the same request that the latency check will time."""
    length = min(INPUT_TOKENS, generation.max_input_tokens or context, context - OUTPUT_TOKENS - 1)
    return Workload(input_tokens=length, output_tokens=OUTPUT_TOKENS, replies=generation.best_of)


async def best_time(
    endpoint: TextEndpoint, workload: Workload, time_limit: float | None
) -> float | None:
    """Return the minimum time of a few rounds, or None if the first exceeds the timeout."""
    endpoint = endpoint.with_settings(Generation())
    sampling = Sampling(max_tokens=workload.output_tokens)
    options = Options(sampling, workload.replies, ignore_eos=True, speculative=False)
    times: list[float] = []
    while len(times) < _ROUNDS and sum(times) < _ENOUGH_SECONDS:
        prompt = await asyncio.to_thread(timed_prompt, endpoint, workload.input_tokens)
        started = time.perf_counter()
        try:
            async with asyncio.timeout(time_limit):
                await endpoint.complete(prompt, options)
        except TimeoutError:
            break
        times.append(time.perf_counter() - started)
    return min(times, default=None)
