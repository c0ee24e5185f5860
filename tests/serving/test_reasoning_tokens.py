"""Reasoning tokens are counted exactly, and a budget limits them, in every family's format."""

import aiohttp
import pytest

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import Options, collect_replies
from modelyard.schemas.spec import Generation
from modelyard.serving.external import ExternalEndpoint
from modelyard.serving.protocol.anthropic import MessagesRequest
from modelyard.serving.protocol.openai import ChatRequest
from tests.support.family_templates import FAMILIES
from tests.support.mock_server import mock_server
from tests.support.scripted_models import replaying_endpoint
from tests.support.servers import HELLO

THOUGHT, ANSWER = "one two three four " * 8 + "done", "Zoë is here."
REASONING_FAMILIES = [name for name, family in FAMILIES.items() if family.reasons]


class Model:
    """A family's model, which writes THOUGHT and then ANSWER, or ANSWER after any reasoning."""

    def __init__(self, scripted_chat, family, tokens_per_delta=1):
        template, special, _ = FAMILIES[family]
        self.endpoint = replaying_endpoint(
            scripted_chat,
            template,
            lambda prompt: ANSWER if "one" in prompt.rpartition("Hello!")[2] else self.output,
            special=special,
            tokens_per_delta=tokens_per_delta,
        )
        self.prompter = prompter = self.endpoint.prompter
        message = {"role": "assistant", "content": ANSWER, "reasoning_content": THOUGHT}
        whole = prompter.render([*HELLO, message], finished=True)
        self.output = whole.removeprefix(prompter.render(HELLO)).removesuffix("<|end|>")

    async def reply(self, max_tokens=1000, **thinking):
        thinking = {"type": "enabled", **thinking}
        request = MessagesRequest(
            model="m", messages=HELLO, max_tokens=max_tokens, thinking=thinking
        )
        prepared = await self.endpoint.prepare_request(request.to_neutral())
        (reply,) = await collect_replies(self.endpoint.execute(prepared))
        return reply


@pytest.mark.parametrize("tokens_per_delta", [1, 7, 10_000])
@pytest.mark.parametrize("family", REASONING_FAMILIES)
async def test_the_tokens_before_the_answer_are_reasoning(family, tokens_per_delta, scripted_chat):
    model = Model(scripted_chat, family, tokens_per_delta)

    reply = await model.reply()

    before_answer = model.prompter.tokenize(model.output.partition(ANSWER)[0])
    assert (reply.reasoning, reply.text) == (THOUGHT, ANSWER)
    assert reply.reasoning_count == len(before_answer)


@pytest.mark.parametrize("family", REASONING_FAMILIES)
async def test_reasoning_ends_at_its_budget_and_the_answer_follows(family, scripted_chat):
    model = Model(scripted_chat, family)

    reply = await model.reply(budget_tokens=30)

    assert (reply.reasoning_count, reply.text, reply.finish) == (30, ANSWER, "stop")
    assert THOUGHT.startswith(reply.reasoning)
    first, second = model.endpoint.pool().prompts
    parsed = Model(scripted_chat, family)
    parsed.output = second.removeprefix(first) + ANSWER  # as if the model had written it all
    again = await parsed.reply()
    assert (again.reasoning, again.text) == (reply.reasoning, ANSWER)


async def test_a_budget_closes_reasoning_that_the_request_opened(scripted_chat):
    model = Model(scripted_chat, "Qwen3")
    model.output = THOUGHT
    opened = [*HELLO, {"role": "assistant", "content": "<think>\nSo: "}]
    request = ChatRequest(
        model="m", messages=opened, continue_final_message=True, thinking_token_budget=30
    )

    prepared = await model.endpoint.prepare_request(request.to_neutral())
    (reply,) = await collect_replies(model.endpoint.execute(prepared))

    first, second = model.endpoint.pool().prompts
    assert "<think>" not in second.removeprefix(first)
    assert (reply.reasoning_count, reply.text) == (30, ANSWER)


async def test_a_budget_that_is_not_reached_changes_nothing(scripted_chat):
    model = Model(scripted_chat, "Qwen3")

    reply = await model.reply(budget_tokens=900)

    assert (reply.reasoning, reply.text) == (THOUGHT, ANSWER)
    assert len(model.endpoint.pool().prompts) == 1


@pytest.mark.parametrize("max_tokens", [30, 31, 42])
async def test_max_tokens_limits_the_reasoning_and_the_answer_together(max_tokens, scripted_chat):
    reply = await Model(scripted_chat, "Qwen3").reply(max_tokens, budget_tokens=30)

    assert reply.finish == "length"
    assert reply.count <= max_tokens


async def test_thinking_is_refused_for_a_model_that_does_not_reason(scripted_chat):
    with pytest.raises(ModelyardError) as raised:
        await Model(scripted_chat, "LFM2").reply()

    assert raised.value.code == "unsupported"


async def test_an_external_endpoint_is_believed_about_its_reasoning_tokens(scripted_chat):
    choice = {"message": {"reasoning_content": THOUGHT}, "finish_reason": "length"}
    usage = {"completion_tokens": 40, "completion_tokens_details": {"reasoning_tokens": 33}}

    with mock_server(lambda _: (200, {"choices": [choice], "usage": usage})) as (url, _):
        async with aiohttp.ClientSession() as session:
            endpoint = ExternalEndpoint(scripted_chat.launch, Generation(), url, "m", None, session)
            (reply,) = (await endpoint.complete(HELLO, Options())).replies

    assert (reply.count, reply.reasoning_count) == (40, 33)
