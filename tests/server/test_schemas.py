"""Constraints and forced calls on the real engines. A random model obeys none by chance."""

import json
import re
from itertools import permutations

import jsonschema
import openai
import pytest
from pydantic import BaseModel

from tests.support.servers import HELLO, UNCHECKED

SHORT = {"type": "string", "maxLength": 4}
ORDER = {
    "type": "object",
    "properties": {"pattern": SHORT, "size": {"$ref": "#/$defs/size"}},
    "required": ["pattern", "size"],
    "additionalProperties": False,
    "$defs": {"size": {"enum": ["small", "large"]}},
}
TOOLS = [
    {"type": "function", "function": {"name": "order", "parameters": ORDER}},
    {"type": "function", "function": {"name": "wait"}},
]


def constrained_to(schema):
    format = {"type": "json_schema", "json_schema": {"name": "it", "schema": schema}}
    return {"response_format": format, "max_tokens": 150}


def test_every_reply_matches_its_schema_whatever_the_stop_strings(yard, model):
    reply = yard.ask(model, n=4, stop='"', extra_body={"ignore_eos": True}, **constrained_to(ORDER))

    for choice in reply.choices:
        jsonschema.validate(json.loads(choice.message.content), ORDER)
    assert [choice.finish_reason for choice in reply.choices] == ["stop"] * 4


def test_the_official_client_parses_a_stream_into_its_model(yard, model):
    class Answer(BaseModel):
        agreed: bool

    with yard.openai.chat.completions.stream(
        model=model, messages=HELLO, response_format=Answer
    ) as stream:
        assert isinstance(stream.get_final_completion().choices[0].message.parsed, Answer)


def test_json_mode_gives_an_object(yard, model):
    reply = yard.ask(model, response_format={"type": "json_object"})

    assert reply.choices[0].message.content.lstrip().startswith("{")


@pytest.mark.parametrize(
    "schema",
    [
        {"type": "string", "pattern": r"^\d{3}-\d{2}$"},
        {"type": "number", "minimum": 0.25, "maximum": 0.5, "multipleOf": 0.25},
    ],
)
def test_a_bound_or_a_pattern_is_enforced_or_rejected(schema, yard, model):
    if model == "on-llamacpp":
        with pytest.raises(openai.BadRequestError, match="does not support"):
            yard.ask(model, stream=True, **constrained_to(schema))
    else:
        for choice in yard.ask(model, n=4, **constrained_to(schema)).choices:
            jsonschema.validate(json.loads(choice.message.content), schema)


@pytest.mark.parametrize(
    ("schema", "message"),
    [
        ({"type": "strng"}, "not valid"),
        ({"properties": {"a": {"$ref": "other.json"}}}, "nothing is fetched"),
        ({"description": "x" * 100_000}, "over the limit"),
        ({"type": "array", "uniqueItems": True}, "cannot enforce this JSON schema"),
        ({"$ref": "#/$defs/missing"}, "missing"),
        ({"type": "integer", "enum": ["a"]}, "cannot enforce this JSON schema"),
    ],
)
def test_a_bad_schema_is_a_400_for_that_request_alone(schema, message, yard, model):
    with pytest.raises(openai.BadRequestError, match=message):
        yard.ask(model, **constrained_to(schema))

    assert yard.ask(model).choices


@pytest.mark.parametrize(
    "marks", ["<tool_call>", "[TOOL_CALLS]", '<|start_header_id|> "parameters"']
)
def test_a_call_can_be_forced_in_each_format(marks, yard, model, tiny, name):
    template = "{# " + marks + " #}{{ messages[0].content }}"
    engine, generation = model.removeprefix("on-"), {"chat_template": template}
    yard.client.release(
        tiny(), name=name, engine=engine, slots=4, checks=UNCHECKED, generation=generation
    )
    request = {"tools": TOOLS, "max_tokens": 200}

    named = yard.ask(name, tool_choice=TOOLS[0], **request).choices[0]
    *_, last = yard.ask(name, tool_choice="required", stream=True, **request)

    (call,) = named.message.tool_calls
    assert (named.finish_reason, named.message.content) == ("tool_calls", None)
    jsonschema.validate(json.loads(call.function.arguments), ORDER)
    assert last.choices[0].delta.tool_calls[0].function.name in ("order", "wait")


def test_a_forced_call_resolves_each_tools_own_references(yard, model, tiny, name):
    def tool(name, size):
        parameters = ORDER | {"definitions": {"size": {"const": size}}, "required": ["size"]}
        parameters["properties"] = {"size": {"$ref": "#/definitions/size"}}
        return {"type": "function", "function": {"name": name, "parameters": parameters}}

    engine, template = model.removeprefix("on-"), "{# <tool_call> #}{{ messages[0].content }}"
    yard.client.release(
        tiny(),
        name=name,
        engine=engine,
        slots=4,
        checks=UNCHECKED,
        generation={"chat_template": template},
    )

    for tools in permutations([tool("a", "a"), tool("b", "b")]):
        reply = yard.ask(name, tools=tools, tool_choice="required", max_tokens=99)

        call = reply.choices[0].message.tool_calls[0].function
        assert json.loads(call.arguments) == {"size": call.name}


def test_a_chat_is_constrained_to_a_choice(yard, model):
    reply = yard.ask(model, n=4, max_tokens=20, extra_body={"guided_choice": [" spam", "ham"]})

    assert {choice.message.content for choice in reply.choices} <= {" spam", "ham"}


@pytest.mark.parametrize(
    ("fields", "pattern"),
    [
        ({"structured_outputs": {"regex": r"\d{3}"}}, r"\d{3}"),
        ({"grammar": 'root ::= "one; two"', "stop": ";"}, "one"),
        ({"response_format": {"type": "json_object", "schema": {"const": 7}}}, r"7\s*"),
    ],
)
def test_a_completion_is_constrained(fields, pattern, yard, model):
    reply = yard.post("/v1/completions", model=model, prompt="Hi", max_tokens=99, **fields)

    assert re.fullmatch(pattern, reply["choices"][0]["text"])


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize(
    ("field", "value"),
    [
        ("guided_regex", "(a"),
        ("guided_regex", "a" * 100_001),
        ("grammar", "root ::= missing"),
        ("guided_json", {"type": "array", "uniqueItems": True}),
        ("prompt_logprobs", 1),
    ],
    ids=lambda value: str(value)[:20],
)
def test_what_cannot_be_honoured_gets_a_400_that_names_it(field, value, stream, yard, model):
    with pytest.raises(openai.BadRequestError, match=f"'{field}'") as raised:
        yard.ask(model, stream=stream, extra_body={field: value})

    assert raised.value.param == field


@pytest.mark.parametrize("stream", [False, True])
@pytest.mark.parametrize("padding", [0, 30_000], ids=["inline", "in a helper process"])
def test_unknown_fields_are_named_in_a_header(padding, stream, yard, model):
    body = {"model": model, "messages": HELLO, "max_tokens": 1, "stream": stream, "store": False}

    known = yard.http.post("/v1/chat/completions", json=body)
    unknown = yard.http.post("/v1/chat/completions", json=body | {"a\nb": [0] * padding, "c": 1})

    assert "x-modelyard-unknown-fields" not in known.headers
    assert (unknown.status_code, unknown.headers["x-modelyard-unknown-fields"]) == (200, "a%0Ab, c")
