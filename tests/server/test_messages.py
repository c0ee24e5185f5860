"""`/v1/messages`, with Anthropic's SDK and against its types."""

import anthropic
import pytest
from anthropic import types
from anthropic.types.beta import message_create_params as beta_params
from pydantic import BaseModel, TypeAdapter

from modelyard.core.errors import ModelyardError
from modelyard.schemas.generation import MAX_MESSAGES, Delta, Options, Prepared
from modelyard.schemas.release import MAX_BODY_BYTES
from modelyard.serving.protocol.anthropic import MessagesRequest
from modelyard.serving.protocol.fields import field_table
from modelyard.serving.text_endpoint import PreparedRequest
from tests.support.dialects import (
    CALLS,
    CHAT_TOOLS,
    CITY,
    THINKING,
    anthropic_for,
    chat_prompt,
    last_prompt,
    named_events,
    tool_round_trip,
)
from tests.support.servers import HELLO, KEY

PATH = "/v1/messages"
BODY = {"model": "bot", "messages": HELLO, "max_tokens": 30}
TOOLS = [{"name": "weather", "input_schema": CITY}]
EVERY_KIND = [*THINKING, "Check", "ing.", *CALLS]
PREFILLED = [*HELLO, {"role": "assistant", "content": "Well,"}]


@pytest.fixture(params=["whole", "streamed"])
def create(request, scripted):
    """Return the message for a request, when the model writes these pieces."""

    def create(pieces, **fields):
        scripted.engine.behave(pieces=pieces)
        if request.param == "whole":
            return scripted.anthropic.messages.parse(**BODY | fields)
        with scripted.anthropic.messages.stream(**BODY | fields) as stream:
            return stream.get_final_message()

    return create


def test_a_message_has_its_thinking_its_text_and_their_usage(create, scripted):
    message = create([*THINKING, "Hi", " there"])

    thinking, text = message.content
    assert (thinking.thinking, text.text) == ("Use the tool.", "Hi there")
    assert message.usage.input_tokens == len(chat_prompt(scripted, HELLO))
    assert message.usage.output_tokens == 7
    assert message.usage.output_tokens_details.thinking_tokens == 5


@pytest.mark.parametrize(
    ("fields", "reason", "sequence", "text"),
    [
        ({}, "end_turn", None, "One two"),
        ({"max_tokens": 1}, "max_tokens", None, "One"),
        ({"stop_sequences": ["never", "wo", "e t"]}, "stop_sequence", "e t", "On"),
        ({"stop_sequences": ["One"]}, "stop_sequence", "One", ""),
    ],
)
def test_a_message_says_why_it_stopped(fields, reason, sequence, text, create):
    message = create(["One", " two"], **fields)

    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert message.content[0].text == text


def test_a_stop_string_that_the_client_did_not_send_ends_the_turn():
    prepared = PreparedRequest([Prepared([1])], Options())
    renderer = MessagesRequest(**BODY).renderer("1", prepared)

    message = renderer.whole([Delta(0, "Hi", finish="stop", stop_string="\nUser:")])

    assert (message["stop_reason"], message["stop_sequence"]) == ("end_turn", None)


@pytest.mark.parametrize("display", ["summarized", "omitted"])
def test_a_tool_round_trip_gives_the_prompt_of_the_same_chat(display, create, scripted):
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    asked = {"system": system, "tools": TOOLS, "thinking": {"type": "adaptive", "display": display}}
    question = {"role": "user", "content": "Weather?"}
    first = create(EVERY_KIND, messages=[question], **asked)
    ids = [block.id for block in first.content[2:]]
    results = [{"type": "tool_result", "tool_use_id": id, "content": "Sunny"} for id in ids]
    turns = [{"role": "assistant", "content": first.content}, {"role": "user", "content": results}]

    create(["Sunny."], messages=[question, *turns], **asked)

    assert first.stop_reason == "tool_use"
    assert bool(first.content[0].thinking) == (display == "summarized")
    assert last_prompt(scripted) == chat_prompt(scripted, tool_round_trip(ids), tools=CHAT_TOOLS)


def test_a_failed_tool_result_says_so_and_text_may_follow_it():
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "a", "content": "Timeout", "is_error": True}
    turns = [("assistant", [call]), ("user", [result, {"text": "Retry."}]), ("user", "Please.")]
    messages = [{"role": role, "content": content} for role, content in turns]

    chat = MessagesRequest(**BODY | {"messages": messages}).to_neutral().input

    assert chat.messages[1:] == [
        {"role": "tool", "content": "Error: Timeout", "tool_call_id": "a"},
        {"role": "user", "content": "Retry.\nPlease."},
    ]


def test_tool_results_count_towards_the_limit_on_messages():
    call = {"type": "tool_use", "id": "a", "name": "weather", "input": {}}
    results = [{"type": "tool_result", "tool_use_id": "a"}] * MAX_MESSAGES
    messages = [{"role": "assistant", "content": [call]}, {"role": "user", "content": results}]

    with pytest.raises(ModelyardError, match=f"{MAX_MESSAGES:,}"):
        MessagesRequest(**BODY | {"messages": messages}).to_neutral()


@pytest.mark.parametrize(
    ("choice", "shown", "required", "parallel"),
    [
        ({"type": "auto", "disable_parallel_tool_use": True}, 2, 0, False),
        ({"type": "any"}, 2, 2, True),
        ({"type": "tool", "name": "weather"}, 2, 1, True),
        ({"type": "none"}, 0, 0, True),
    ],
)
def test_tool_choice_limits_the_calls(choice, shown, required, parallel):
    tools = [*TOOLS, {"name": "wait", "input_schema": {}}]

    chat = MessagesRequest(**BODY, tools=tools, tool_choice=choice).to_neutral().input

    assert (len(chat.tools), len(chat.must_call), chat.parallel_calls) == (
        shown,
        required,
        parallel,
    )


def test_a_final_assistant_message_is_continued(create, scripted):
    message = create([" hello"], messages=PREFILLED)

    assert message.content[0].text == " hello"
    assert last_prompt(scripted) == chat_prompt(scripted, PREFILLED, continue_final_message=True)


def test_thinking_can_be_turned_off(create, scripted):
    create(["Hi"], thinking={"type": "disabled"})

    assert last_prompt(scripted) == chat_prompt(scripted, HELLO, reasoning_effort="none")
    assert last_prompt(scripted) != chat_prompt(scripted, HELLO)


def test_structured_output_is_parsed_by_the_sdk(create, scripted):
    class Place(BaseModel):
        city: str

    message = create(['{"city":', ' "Oslo"}'], output_format=Place)

    assert message.parsed_output == Place(city="Oslo")
    assert scripted.engine.events("requests")[-1]["json_schema"]["required"] == ["city"]


def test_messages_and_events_match_the_types_of_the_sdk(scripted):
    scripted.engine.behave(pieces=EVERY_KIND)
    body = BODY | {"tools": TOOLS}

    types.Message.model_validate(scripted.post(PATH, **body))
    events = named_events(scripted.http.post(PATH, json=body | {"stream": True}))

    TypeAdapter(list[types.RawMessageStreamEvent]).validate_python(events)
    outline = [(e["type"], e.get("index")) for e in events if e["type"] != "content_block_delta"]
    blocks = [(f"content_block_{step}", index) for index in range(4) for step in ("start", "stop")]
    ending = [("message_delta", None), ("message_stop", None)]
    assert outline == [("message_start", None), *blocks, *ending]


def test_tokens_are_counted_as_a_message_would_count_them(scripted):
    asked = {"model": "bot", "messages": HELLO, "system": "Be brief.", "tools": TOOLS}
    message = scripted.anthropic.messages.create(**asked, max_tokens=1)

    assert (
        scripted.anthropic.messages.count_tokens(**asked).input_tokens == message.usage.input_tokens
    )


def test_tokens_are_counted_past_the_context(scripted):
    messages = [{"role": "user", "content": "x " * 2000}]

    counted = scripted.anthropic.messages.count_tokens(model="bot", messages=messages)

    assert counted.input_tokens > scripted.anthropic.models.retrieve("bot").max_input_tokens


def test_models_are_listed_for_the_sdk_and_unchanged_for_other_clients(scripted):
    model, *_ = scripted.anthropic.models.list()

    assert types.ModelInfo.model_validate(model.to_dict()).display_name == "bot"
    assert "display_name" not in scripted.http.get("/v1/models").json()["data"][0]


def test_a_bearer_token_is_accepted_too(scripted):
    client = anthropic.Anthropic(base_url=scripted.url, auth_token=KEY)

    assert client.messages.count_tokens(model="bot", messages=HELLO).input_tokens > 0


def _content(*blocks):
    return {"messages": [{"role": "user", "content": list(blocks)}]}


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"max_tokens": None}, "max_tokens"),
        ({"container": "c1"}, "container"),
        ({"tools": [{"type": "web_search_20250305", "name": "web_search"}]}, "tools.0"),
        ({"tool_choice": {"type": "tool"}}, "tool_choice"),
        (_content({"type": "document"}), "document"),
        (_content({"type": "thinking", "thinking": "Hm"}), "thinking"),
        (_content({"type": "tool_result", "tool_use_id": "gone"}), "gone"),
        ({"messages": PREFILLED, "thinking": {"type": "enabled"}}, "'thinking'"),
        (
            {"tools": TOOLS, "tool_choice": {"type": "any"}, "thinking": {"type": "enabled"}},
            "'thin",
        ),
    ],
)
def test_what_cannot_be_honoured_is_refused_by_name(fields, named, scripted):
    with pytest.raises(anthropic.BadRequestError) as raised:
        scripted.anthropic.messages.create(**BODY, extra_body=fields)

    assert named in raised.value.body["error"]["message"]


@pytest.mark.parametrize("path", [PATH, f"{PATH}/count_tokens"])
@pytest.mark.parametrize(
    ("change", "status", "type"),
    [
        ({"content": b"{"}, 400, "invalid_request_error"),
        ({"headers": {"authorization": "", "x-api-key": "wrong"}}, 401, "authentication_error"),
        ({"json": BODY | {"model": "nobody"}}, 404, "not_found_error"),
        ({"method": "GET"}, 405, "invalid_request_error"),
        ({"content": b" " * (MAX_BODY_BYTES + 1)}, 413, "invalid_request_error"),
    ],
)
def test_every_error_has_the_shape_of_the_api(path, change, status, type, scripted):
    response = scripted.http.request(**{"method": "POST", "url": path} | change)

    assert response.status_code == status
    assert types.ErrorResponse.model_validate(response.json()).error.type == type
    assert ("allow" in response.headers) == (status == 405)


def test_the_sdk_gets_its_own_errors_from_other_routes(scripted):
    with pytest.raises(anthropic.NotFoundError) as missing:
        scripted.anthropic.messages.batches.list()
    with pytest.raises(anthropic.AuthenticationError) as refused:
        anthropic_for(scripted, "wrong").models.list()

    assert missing.value.body["error"]["type"] == "not_found_error"
    assert refused.value.body["error"]["type"] == "authentication_error"


def test_every_parameter_of_the_sdk_has_a_rule():
    parameters = {*beta_params.MessageCreateParamsStreaming.__annotations__}
    parameters |= {*types.message_create_params.MessageCreateParamsStreaming.__annotations__}
    headers = {"betas", "user_profile_id", "workspace_id"}

    assert parameters - {*MessagesRequest.model_fields, *field_table(MessagesRequest)} == headers
