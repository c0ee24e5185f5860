"""Assistant prefill, tool choice and strict templates, on a model that writes scripted replies."""

import json

import pytest
from transformers.utils.chat_template_utils import render_jinja_template

from modelyard import ModelyardError
from modelyard.schemas.generation import collect_replies
from modelyard.schemas.spec import Persona
from modelyard.serving.protocol.openai import ChatRequest
from tests.support.family_templates import FAMILIES
from tests.support.scripted_models import replaying_endpoint

HELLO = {"role": "user", "content": "Hi"}
QWEN = FAMILIES["Qwen3"].template
TRIMMING = "{% for m in messages %}[{{ m.content | trim }}]{% endfor %}"
ALTERNATING = (
    "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}"
    "{{ raise_exception('Roles must alternate') }}{% endif %}{{ m.content }}{% endfor %}"
)
SEATS = {"properties": {"seats": {"type": "integer"}}, "required": ["seats"]}
TOOLS = [{"type": "function", "function": {"name": "book", "parameters": SEATS}}]
STRICT = [{"type": "function", "function": TOOLS[0]["function"] | {"strict": True}}]
JSON_MODE = {"type": "json_object"}


def call(seats):
    return json.dumps({"name": "book", "arguments": {"seats": seats}})


def tagged(*seats):
    return "".join(f"<tool_call>\n{call(each)}\n</tool_call>" for each in seats)


def seats_of(reply):
    return [json.loads(each.arguments)["seats"] for each in reply.calls]


def prefilled(content):
    messages = [HELLO, {"role": "assistant", "content": content}]
    return {"messages": messages, "continue_final_message": True}


@pytest.fixture
def ask(scripted_chat):
    """Return the replies and the engine's prompts, when it writes each of `outputs` in turn."""

    async def ask(template, *outputs, special=(), persona=None, **fields):
        script = iter(outputs or [""])
        endpoint = replaying_endpoint(
            scripted_chat, template, lambda _: next(script), special=special, persona=persona
        )
        request = ChatRequest.parse(json.dumps({"model": "m", "messages": [HELLO]} | fields))
        prepared = await endpoint.prepare_request(request.to_neutral())
        return await collect_replies(endpoint.execute(prepared)), endpoint.pool().prompts

    return ask


@pytest.mark.parametrize("template", [QWEN, TRIMMING, FAMILIES["gpt-oss"].template])
@pytest.mark.parametrize("content", ["It is", "It is "])
async def test_the_final_message_is_continued_as_in_transformers(template, content, ask):
    fields = prefilled(content)
    (expected,), _ = render_jinja_template(
        [fields["messages"]], chat_template=template, continue_final_message=True
    )

    (reply,), prompts = await ask(template, " five.", **fields)

    assert (prompts, reply.text) == ([expected], " five.")


async def test_a_persona_can_be_continued(ask):
    _, prompts = await ask("", persona=Persona(bot_name="Mira"), **prefilled("Well,"))

    assert prompts == ["<s>User: Hi\nMira: Well,"]


async def test_a_prefill_that_opens_the_reasoning_is_continued_as_reasoning(ask):
    (reply,), _ = await ask(QWEN, "add.</think>Five.", **prefilled("<think>I must "))

    assert (reply.reasoning, reply.text) == ("add.", "Five.")


@pytest.mark.parametrize(
    ("template", "fields"),
    [(QWEN, {"continue_final_message": True}), ("{{ messages[0].content }}", prefilled("A"))],
)
async def test_a_message_that_cannot_be_continued_is_refused(template, fields, ask):
    with pytest.raises(ModelyardError) as raised:
        await ask(template, **fields)

    assert raised.value.param == "continue_final_message"


async def test_the_generation_prompt_can_be_left_out(ask):
    _, (without,) = await ask(QWEN, add_generation_prompt=False)
    _, (usual,) = await ask(QWEN)

    assert usual == without + "<|turn|>assistant"


@pytest.mark.parametrize(("parallel", "seats"), [(None, [1, 2]), (False, [1])])
async def test_parallel_calls_can_be_turned_off(parallel, seats, ask):
    (reply,), _ = await ask(QWEN, tagged(1, 2), tools=TOOLS, parallel_tool_calls=parallel)

    assert seats_of(reply) == seats


async def test_with_tools_and_a_format_each_reply_is_a_call_or_in_the_format(ask):
    answer = json.dumps({"note": tagged(3)})

    (called, answered), _ = await ask(
        QWEN, tagged(2), "I think that", answer, n=2, tools=TOOLS, response_format=JSON_MODE
    )

    assert (seats_of(called), called.text, called.finish) == ([2], "", "tool_calls")
    assert (answered.calls, answered.text, answered.finish) == ([], answer, "stop")
    assert answered.count == len(answered.tokens) + 1


async def test_a_call_that_breaks_a_strict_schema_is_generated_again_under_it(ask):
    (reply,), prompts = await ask(QWEN, tagged("two"), call(2), tools=STRICT)

    assert (seats_of(reply), reply.finish) == ([2], "tool_calls")
    assert prompts[1] == prompts[0] + "<tool_call>\n"


@pytest.mark.parametrize(("tools", "seats"), [(STRICT, 2), (TOOLS, "two")])
async def test_any_other_call_is_generated_once(tools, seats, ask):
    (reply,), prompts = await ask(QWEN, tagged(seats), tools=tools)

    assert (seats_of(reply), len(prompts)) == ([seats], 1)


@pytest.mark.parametrize("parameters", [{"type": "objet"}, True])
@pytest.mark.parametrize("choice", ["auto", "required"])
async def test_an_enforced_tool_needs_a_valid_schema(choice, parameters, ask):
    tool = {"type": "function", "function": {"name": "f", "strict": True, "parameters": parameters}}

    with pytest.raises(ModelyardError) as raised:
        await ask(QWEN, tools=[tool], tool_choice=choice)

    assert (raised.value.code, raised.value.param) == ("invalid_request", "tools")


async def test_call_ids_are_mapped_to_those_that_mistrals_template_accepts(ask):
    template = (
        "{# [TOOL_CALLS] #}{% for m in messages %}{% for c in m.tool_calls %}{{ c.id }} "
        "{% endfor %}{% if m.tool_call_id %}{{ m.tool_call_id }} {% endif %}{% endfor %}"
    )
    ids = ["call_a_000000000", "call_b_000000000", "a1b2c3d4e"]
    calls = [{"id": id, "function": {"name": "f", "arguments": ""}} for id in ids]
    results = [{"role": "tool", "tool_call_id": id} for id in ids]

    _, (prompt,) = await ask(
        template, messages=[{"role": "assistant", "tool_calls": calls}, *results]
    )

    mapped = prompt.split()
    assert mapped[:3] == mapped[3:]
    assert len(set(mapped)) == 3
    assert all(len(id) == 9 and id.isalnum() for id in mapped)
    assert mapped[2] == "a1b2c3d4e"


@pytest.mark.parametrize(
    ("roles", "remedy"),
    [
        (["system", "assistant", "user"], "user message before it"),
        (["user", "user"], "Join the consecutive"),
        (["user", "system"], "one at the start"),
    ],
)
async def test_a_template_that_rejects_an_order_of_roles_gets_a_remedy(roles, remedy, ask):
    with pytest.raises(ModelyardError) as raised:
        await ask(ALTERNATING, messages=[{"role": role, "content": "Hi"} for role in roles])

    assert remedy in raised.value.hint
