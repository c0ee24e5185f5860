"""Stress: how long a long request takes, along the whole serving path."""

import asyncio
import secrets
import time
from collections.abc import Awaitable, Callable, Sequence

import numpy as np

from modelyard.checks.prompts import long_prompt
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.evidence import Evidence, Verdict
from modelyard.domain.generation import Options, Sampling
from modelyard.domain.progress import Progress
from modelyard.domain.spec import DEFAULT_PERCENTILE, StressCheck
from modelyard.serving.endpoint import Endpoint

REQUESTS, ATTEMPTS = 5, 3
INPUT_TOKENS, OUTPUT_TOKENS = 1000, 64
PERCENTILES = (5, *range(10, 100, 10), 95, 99)


async def check_stress(endpoint: Endpoint, limits: StressCheck, progress: Progress) -> Evidence:
    length = min(
        INPUT_TOKENS, endpoint.max_input_tokens, endpoint.launch.context - OUTPUT_TOKENS - 1
    )
    options = Options(Sampling(max_tokens=OUTPUT_TOKENS, stop=[]), ignore_eos=True)
    lengths = []

    async def timed_request() -> float:
        # A fresh seed each time, so that no cache helps: not even one left by an earlier release.
        prompt = await asyncio.to_thread(long_prompt, endpoint, length, secrets.randbits(64))
        started = time.perf_counter()
        completion = await endpoint.complete(prompt, options)
        seconds = time.perf_counter() - started
        if (count := completion.replies[0].count) != OUTPUT_TOKENS:
            message = f"The reply had {count} tokens, not {OUTPUT_TOKENS}."
            raise ModelyardError(Code.ENGINE_FAILED, message, "See `modelyard logs`.")
        lengths.append(len(completion.prompt))
        return seconds

    evidence = await run_attempts(timed_request, limits, progress)
    if lengths:
        evidence.metrics |= {
            "input_tokens": round(np.mean(lengths)),
            "output_tokens": OUTPUT_TOKENS,
        }
    return evidence


async def run_attempts(
    timed_request: Callable[[], Awaitable[float]], limits: StressCheck, progress: Progress
) -> Evidence:
    """One attempt passes only if every request is in time. Else all three are pooled."""
    limit, percentile = limits.max_latency, limits.percentile or DEFAULT_PERCENTILE
    stated = {"max_latency": limit, "percentile": percentile} if limit else {}
    latencies: list[float] = []
    for attempt in range(1, ATTEMPTS + 1):
        for request in range(REQUESTS):
            progress(request / REQUESTS, f"attempt {attempt}, request {request + 1} of {REQUESTS}")
            try:
                latencies.append(await timed_request())
            except ModelyardError as error:
                summary = f"A request failed. {error.message}"
                return Evidence(
                    verdict=Verdict.FAILED, summary=summary, hint=error.hint, limits=stated
                )
        if not limit or max(latencies) <= limit:
            break

    judged = float(np.percentile(latencies, percentile))
    verdict, hint = Verdict.PASSED if limit else Verdict.MEASURED, ""
    summary = f"Latency {judged:.3g} s at percentile {percentile:g}"
    if limit and judged > limit:
        verdict, hint = (
            Verdict.FAILED,
            "Use a smaller model or a faster machine, or raise --max-latency.",
        )
        summary += f" is over the limit of {limit:g} s, after {attempt} attempts"
    return Evidence(
        verdict=verdict,
        summary=f"{summary}.",
        hint=hint,
        metrics={
            "latency": judged,
            "percentile": percentile,
            **summarize(latencies),
            "attempts": attempt,
        },
        limits=stated,
        details={"latencies": latencies},
    )


def summarize(latencies: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{p}": float(np.percentile(latencies, p)) for p in PERCENTILES}
    return {**percentiles, "mean": float(np.mean(latencies))}
