"""Limits the tokens that a reply spends on reasoning, by closing the reasoning for the model."""

from collections.abc import Callable
from contextlib import aclosing
from dataclasses import replace

from modelyard.core.lanes import run_in_lane
from modelyard.schemas.generation import Delta, Prepared
from modelyard.serving.postprocessing import prefill_of, prompt_tail
from modelyard.serving.prompter import Prompter
from modelyard.serving.reasoning import find_reasoning_format
from modelyard.serving.text_endpoint import Deltas


async def sample_within_budget(
    sample: Callable[[Prepared, int], Deltas],
    prompter: Prompter,
    prompt: Prepared,
    budget: int,
    max_tokens: int,
) -> Deltas:
    """Generate one reply with `sample(prompt, max_tokens)`.

    If its reasoning reaches the budget, that call is cancelled. A second one, whose prompt ends
    with the reasoning and its closing marker, writes the answer. The marker counts towards
    `max_tokens`, so that both calls fit the context.
    """
    pieces, sampled = [], 0
    async with aclosing(sample(prompt, max_tokens)) as deltas:
        async for delta in deltas:
            pieces.append(delta.reasoning)
            sampled += delta.count
            is_reasoning = delta.reasoning_count and not (delta.text or delta.finish)
            yield delta
            if is_reasoning and sampled >= budget:
                break
        else:
            return
    format = find_reasoning_format(prompter.template_for(prompt.tools))
    assert format
    prefill = prefill_of(prompt)
    closed = format.closed_reasoning(prefill or prompt_tail(prompter, prompt), "".join(pieces))
    if prompt.messages and prefill:
        # The second call continues a message whose reasoning is no longer open.
        *earlier, last = prompt.messages
        prompt = replace(prompt, messages=[*earlier, last | {"content": prefill + closed}])
    ids = await run_in_lane(prompter.template, prompter.tokenize, closed)
    if (tokens_left := max_tokens - max(sampled, len(ids))) < 1:
        yield Delta(0, finish="length")
        return
    has_text = False
    async with aclosing(sample(replace(prompt, ids=prompt.ids + ids), tokens_left)) as deltas:
        async for delta in deltas:
            delta.text = delta.text if has_text else delta.text.lstrip()
            has_text = has_text or bool(delta.text)
            yield delta
