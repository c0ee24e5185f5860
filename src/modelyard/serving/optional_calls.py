"""Keeps a request's guarantees when the model is free to call a tool or not.

Engines constrain a whole reply, and models write calls in formats of their own. So the model first
writes freely, and a reply that breaks a guarantee is generated again under a constraint. Only the
prompt's last tokens are prefilled again. The tokens of a discarded attempt count as used.
"""

from collections.abc import Awaitable, Callable, Sequence
from contextlib import aclosing
from dataclasses import replace

from modelyard.schemas.generation import Delta, Options, Sampling, Tool
from modelyard.serving.structured_output import conforms, naming, parameters_of
from modelyard.serving.text_endpoint import Deltas


async def call_or_constrained(
    sample: Callable[[Options], Deltas], options: Options, defaults: Sampling
) -> Deltas:
    """Yield replies that each either start with tool calls, or obey the options' constraint."""
    seed = options.sampling.over(defaults).seed
    for index in range(options.n):
        sampling = options.sampling.model_copy(
            update={"seed": None if seed is None else seed + index}
        )
        constrained, attempt = replace(options, n=1, sampling=sampling), Delta(index)
        free = replace(
            constrained,
            sampling=sampling.model_copy(update={"stop": []}),
            schema=None,
            grammar=None,
            ignore_eos=False,
            streamed=True,
        )
        async with aclosing(sample(free)) as deltas:
            async for delta in deltas:
                attempt.extend(delta)
                if attempt.text.strip():
                    break
        if attempt.calls:
            yield attempt
            continue
        discarded = attempt.count
        async with aclosing(sample(constrained)) as deltas:
            async for delta in deltas:
                delta.index, delta.count, discarded = index, delta.count + discarded, 0
                yield delta


def strict_tools(tools: Sequence[Tool]) -> dict[str, Tool]:
    """Return, by name, the tools whose arguments must match their schema."""
    return {tool["function"]["name"]: tool for tool in tools if tool["function"].get("strict")}


async def with_strict_calls(
    deltas: Deltas, strict: dict[str, Tool], force: Callable[[Tool], Awaitable[Delta]]
) -> Deltas:
    """Where a call breaks its strict tool's schema, replace the reply's calls by a forced one."""
    async with aclosing(deltas):
        async for delta in deltas:
            if tool := await _first_broken(delta, strict):
                forced = await force(tool)
                delta.calls, delta.finish = forced.calls, forced.finish
                delta.count += forced.count
            yield delta


async def _first_broken(delta: Delta, strict: dict[str, Tool]) -> Tool | None:
    for call in delta.calls:
        if tool := strict.get(call.name):
            with naming("tools"):
                if not await conforms(call.arguments, parameters_of(tool)):
                    return tool
    return None
