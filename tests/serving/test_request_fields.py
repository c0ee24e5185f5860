"""Every field of a request is honoured, harmless, refused by name, or reported as unknown."""

import json

import pytest
from pydantic import BaseModel

from modelyard import ModelyardError
from modelyard.schemas.generation import OutputGrammar
from modelyard.serving.optional_calls import strict_tools
from modelyard.serving.protocol.fields import Harmless, Refused, field_table, nested_models
from modelyard.serving.protocol.registry import REQUESTS
from tests.support.descriptions import openai_schemas

CHAT, COMPLETIONS = "/v1/chat/completions", "/v1/completions"
HELLO = {"role": "user", "content": "Hi"}
BODIES = {
    CHAT: {"messages": [HELLO]},
    COMPLETIONS: {"prompt": "Hi"},
    "/v1/embeddings": {"input": "Hi"},
    "/v1/classify": {"input": "Hi"},
    "/v1/rerank": {"query": "Hi", "documents": ["Hi"]},
}
RULES = [(path, *row) for path in BODIES for row in field_table(REQUESTS[path]).items()]
SCHEMA = {"type": "boolean"}
TOOLS = [{"type": "function", "function": {"name": name}} for name in "abc"]


def parse(path=CHAT, /, **fields):
    return REQUESTS[path].parse(json.dumps({"model": "m"} | BODIES[path] | fields).encode())


def neutral(path=CHAT, /, **fields):
    return parse(path, **fields).to_neutral()


def refusal(path=CHAT, /, **fields):
    with pytest.raises(ModelyardError) as raised:
        neutral(path, **fields)
    assert raised.value.http_status == 400
    return raised.value


def described_fields(schema, schemas):
    """Yield the name and the schema of each property, in whichever variant it is."""
    if "$ref" in schema:
        schema = schemas[schema["$ref"].rpartition("/")[2]]
    yield from schema.get("properties", {}).items()
    variants = [each for key in ("allOf", "anyOf", "oneOf") for each in schema.get(key, ())]
    for variant in filter(None, [*variants, schema.get("items")]):
        yield from described_fields(variant, schemas)


def undecided(model, schema, schemas, prefix=""):
    declared = {field.alias or name: name for name, field in model.model_fields.items()}
    for name, inner in described_fields(schema, schemas):
        if name not in declared:
            yield from () if name in field_table(model) else [prefix + name]
        elif models := nested_models(model).get(declared[name]):
            yield from undecided(models[0], inner, schemas, f"{prefix}{name}.")
        elif any(described_fields(inner, schemas)):
            yield f"{prefix}{name}.*"


@pytest.mark.parametrize(
    ("path", "name", "passed_on_whole"),
    [
        (CHAT, "CreateChatCompletionRequest", {"tools.function.*"}),
        (COMPLETIONS, "CreateCompletionRequest", set()),
        ("/v1/embeddings", "CreateEmbeddingRequest", set()),
    ],
)
def test_every_field_in_openais_description_is_decided(path, name, passed_on_whole, outside_data):
    schemas = openai_schemas(outside_data)

    assert set(undecided(REQUESTS[path], schemas[name], schemas)) == passed_on_whole
    assert "user" in undecided(type("Empty", (BaseModel,), {}), schemas[name], schemas)


def test_a_refused_field_gets_a_400_that_names_it():
    for path, name, rule in RULES:
        if isinstance(rule, Refused):
            with pytest.raises(ModelyardError, match=f"'{name}'") as raised:
                parse(path, **{name: "something"})
            assert (raised.value.http_status, raised.value.param) == (400, name)


def test_a_harmless_field_or_a_neutral_value_changes_nothing():
    for path, name, rule in RULES:
        for value in ["something"] if isinstance(rule, Harmless) else [None, *rule.neutral]:
            assert parse(path, **{name: value}) == parse(path), name


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"prompt_logprobs": 0}, "prompt_logprobs"),
        ({"temperature": 9}, "temperature"),
        ({"top_logprobs": 2}, "top_logprobs"),
        ({"n": 1, "best_of": 2}, "best_of"),
        ({"max_tokens": 5, "n_predict": 6}, "n_predict"),
        ({"repetition_penalty": 1.1, "repeat_penalty": 1.2}, "repeat_penalty"),
        ({"messages": [HELLO, HELLO | {"audio": {"id": "a"}}]}, "messages.1.audio"),
        ({"messages": [HELLO | {"content": [{"type": "file"}]}]}, "messages.0.content.0.type"),
        ({"messages": [HELLO | {"content": [{"type": "text"}]}]}, "messages.0.content.0"),
        ({"tools": [{"type": "custom", "custom": {"name": "a"}}]}, "tools.0.type"),
        ({"tools": TOOLS, "tool_choice": {"type": "custom"}}, "tool_choice.type"),
        ({"tools": TOOLS[:1], "tool_choice": TOOLS[1]}, "tool_choice"),
        ({"tool_choice": "required"}, "tool_choice"),
        ({"response_format": {"type": "json_schema"}}, "response_format.json_schema"),
        (
            {"response_format": {"type": "json_schema", "json_schema": {"name": "a"} | SCHEMA}},
            "response_format.json_schema.schema",
        ),
        ({"response_format": {"type": "text", "schema": SCHEMA}}, "response_format.type"),
        ({"structured_outputs": {"structural_tag": "{}"}}, "structured_outputs.structural_tag"),
        ({"guided_choice": []}, "guided_choice"),
        ({"guided_json": "{"}, "guided_json"),
        ({"guided_regex": "a", "grammar": 'root ::= "b"'}, "grammar"),
        ({"continue_final_message": True, "add_generation_prompt": True}, "continue_final_message"),
    ],
)
def test_a_400_names_its_field_at_any_depth(fields, param):
    error = refusal(**fields)

    assert error.param == param
    assert f"'{param}" in error.message


@pytest.mark.parametrize("path", [CHAT, COMPLETIONS])
@pytest.mark.parametrize(
    ("fields", "expected"),
    [
        ({"guided_json": SCHEMA}, SCHEMA),
        ({"guided_json": json.dumps(SCHEMA)}, SCHEMA),
        ({"json_schema": SCHEMA, "grammar": ""}, SCHEMA),
        ({"json_schema": SCHEMA, "guided_json": SCHEMA}, SCHEMA),
        ({"structured_outputs": {"json": SCHEMA}}, SCHEMA),
        ({"structured_outputs": {"json_object": True}}, {"type": "object"}),
        ({"response_format": {"type": "json_object", "schema": SCHEMA}}, SCHEMA),
        ({"response_format": {"type": "json_schema", "schema": SCHEMA}}, SCHEMA),
        ({"response_format": {"type": "text"}}, None),
        ({"guided_choice": ["a", "b"]}, OutputGrammar("choice", ("a", "b"))),
        ({"structured_outputs": {"choice": ["a"]}}, OutputGrammar("choice", ("a",))),
        ({"guided_regex": "a+"}, OutputGrammar("regex", "a+")),
        ({"structured_outputs": {"regex": "a+"}}, OutputGrammar("regex", "a+")),
        ({"guided_grammar": "g"}, OutputGrammar("grammar", "g")),
        ({"structured_outputs": {"grammar": "g"}}, OutputGrammar("grammar", "g")),
        ({"grammar": "g"}, OutputGrammar("grammar", "g")),
    ],
)
def test_each_spelling_of_a_constraint_is_read(path, fields, expected):
    options = neutral(path, **fields).options

    assert (options.grammar or options.schema) == expected


@pytest.mark.parametrize(
    ("fields", "name", "value"),
    [
        ({"n_predict": 7}, "max_tokens", 7),
        ({"n_predict": -1}, "max_tokens", None),
        ({"max_completion_tokens": 7}, "max_tokens", 7),
        ({"repeat_penalty": 1.2}, "repetition_penalty", 1.2),
        ({"seed": -1}, "seed", None),
    ],
)
def test_llamacpps_spellings_of_sampling_parameters_are_read(fields, name, value):
    assert getattr(neutral(COMPLETIONS, **fields).options.sampling, name) == value


@pytest.mark.parametrize(
    ("fields", "budget"),
    [
        ({"thinking_token_budget": 9}, 9),
        ({"thinking_budget_tokens": 0}, 1),
        ({"reasoning_budget_tokens": -1}, None),
    ],
)
def test_each_spelling_of_a_reasoning_budget_is_read(fields, budget):
    assert neutral(**fields).input.template.reasoning_budget == budget


@pytest.mark.parametrize(
    ("path", "fields"),
    [
        (
            "/v1/responses",
            {"input": "Hi", "tools": [{"type": "function", "name": "f", "strict": True}]},
        ),
        (
            "/v1/messages",
            {
                "messages": [HELLO],
                "max_tokens": 9,
                "tools": [{"name": "f", "input_schema": {}, "strict": True}],
            },
        ),
    ],
)
def test_a_tool_is_strict_in_the_other_dialects_too(path, fields):
    request = REQUESTS[path].parse(json.dumps({"model": "m"} | fields))

    assert list(strict_tools(request.to_neutral().input.tools)) == ["f"]


def test_a_documents_other_keys_are_named_as_unknown():
    request = parse("/v1/rerank", documents=["a", {"text": "b", "title": "c"}], top_n=0)

    assert (request.texts, request.unknown_fields) == (["a", "b"], "documents.title")


def test_text_parts_are_joined_by_a_newline():
    parts = [{"type": "text", "text": "Rule one."}, {"type": "text", "text": "Question"}]

    (message,) = neutral(messages=[HELLO | {"content": parts}]).input.messages

    assert message["content"] == "Rule one.\nQuestion"


def test_an_earlier_refusal_and_reasoning_are_read():
    earlier = {"role": "assistant", "content": None, "refusal": "No.", "reasoning": "Hm."}

    (message,) = neutral(messages=[earlier]).input.messages

    assert message == {"role": "assistant", "content": "No.", "reasoning_content": "Hm."}


@pytest.mark.parametrize(
    ("arguments", "parsed"), [("", {}), (" ", {}), (None, {}), ('{"a": 1}', {"a": 1}), ({}, {})]
)
def test_an_earlier_calls_arguments_may_be_empty_or_parsed(arguments, parsed):
    call = {"id": "a", "index": 0, "function": {"name": "f", "arguments": arguments}}

    request = parse(messages=[{"role": "assistant", "tool_calls": [call]}])

    assert (
        request.to_neutral().input.messages[0]["tool_calls"][0]["function"]["arguments"] == parsed
    )
    assert not request.unknown_fields


def test_an_earlier_calls_broken_arguments_are_named():
    call = {"id": "a", "function": {"name": "f", "arguments": "{"}}

    error = refusal(messages=[{"role": "assistant", "tool_calls": [call]}])

    assert error.param == "messages.0.tool_calls.0.function.arguments"


@pytest.mark.parametrize(
    ("mode", "offered", "forced"), [("auto", TOOLS[1:], []), ("required", TOOLS, TOOLS[1:])]
)
def test_allowed_tools_restrict_the_calls(mode, offered, forced):
    choice = {"type": "allowed_tools", "allowed_tools": {"mode": mode, "tools": TOOLS[1:]}}

    chat = neutral(tools=TOOLS, tool_choice=choice).input

    assert (list(chat.tools), list(chat.must_call)) == (offered, forced)


def test_unknown_fields_are_named_once_and_never_reach_the_template():
    part = {"type": "text", "text": "Hi", "mood": 1}
    request = parse(messages=[HELLO | {"weight": 1, "content": [part]}] * 2, colour="red")

    assert request.unknown_fields == "colour, messages.weight, messages.content.mood"
    assert request.to_neutral().input.messages == [HELLO] * 2


def test_any_names_make_a_short_and_safe_header():
    names = [
        "a\r\nSet-Cookie: b",
        "é, x",
        "",
        "_unknown_fields",
        *(f"{n}{'你' * 99}" for n in range(99)),
    ]

    listed = parse(**dict.fromkeys(names, 1)).unknown_fields.split(", ")

    assert listed[:4] == ["a%0D%0ASet-Cookie%3A%20b", "%C3%A9%2C%20x", '""', "_unknown_fields"]
    assert (len(listed), listed[-1], max(map(len, listed))) == (17, "...", 67)


def test_a_refused_field_is_found_after_any_number_of_unknown_ones():
    assert refusal(**dict.fromkeys(map(str, range(99)), 1), min_tokens=3).param == "min_tokens"


@pytest.mark.parametrize(
    ("path", "fields"),
    [("/v1/responses", {"input": "Hi"}), ("/v1/messages", {"messages": [HELLO], "max_tokens": 9})],
)
def test_a_seed_of_minus_one_is_random_in_every_dialect(path, fields):
    request = REQUESTS[path].parse(json.dumps({"model": "m", "seed": -1} | fields).encode())

    assert request.to_neutral().options.sampling.seed is None


@pytest.mark.parametrize("prompt", [[5, -100], [[5], [2**32]]])
def test_a_number_that_cannot_be_a_token_id_is_refused(prompt):
    assert refusal(COMPLETIONS, prompt=prompt, echo=True).param == "prompt"
