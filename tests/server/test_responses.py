"""`/v1/responses`, with OpenAI's SDK and against OpenAI's description of the API."""

import openai
import pytest
from openai.types.responses import response_create_params
from pydantic import BaseModel

from modelyard.core.errors import ModelyardError
from modelyard.serving.protocol.fields import UNKNOWN_FIELDS_HEADER, field_table
from modelyard.serving.protocol.responses import ResponsesRequest
from tests.support.dialects import (
    CALLS,
    CHAT_TOOLS,
    CITY,
    THINKING,
    chat_prompt,
    last_prompt,
    named_events,
    tool_round_trip,
)
from tests.support.servers import HELLO

PATH = "/v1/responses"
BODY = {"model": "bot", "input": "Hello!", "max_output_tokens": 30}
TOOLS = [{"type": "function", "name": "weather", "parameters": CITY}]
EVERY_KIND = [*THINKING, "Check", "ing.", *CALLS]


@pytest.fixture(params=["whole", "streamed"])
def create(request, scripted):
    """Return the response to a request, when the model writes these pieces."""

    def create(pieces, **fields):
        scripted.engine.behave(pieces=pieces)
        if request.param == "whole":
            return scripted.openai.responses.parse(**BODY | fields)
        with scripted.openai.responses.stream(**BODY | fields) as stream:
            return list(stream)[-1].response

    return create


def test_a_response_has_its_reasoning_its_message_and_their_usage(create, scripted):
    response = create([*THINKING, "Hi", " there"], metadata={"run": "7"})

    reasoning, message = response.output
    assert (response.status, response.output_text) == ("completed", "Hi there")
    assert (reasoning.content[0].text, message.role) == ("Use the tool.", "assistant")
    assert response.usage.input_tokens == len(chat_prompt(scripted, HELLO))
    assert response.usage.output_tokens == 7
    assert response.usage.output_tokens_details.reasoning_tokens == 5
    assert response.metadata == {"run": "7"}


def test_a_response_that_reaches_its_limit_is_incomplete(create):
    response = create([*THINKING, "Hi", " there"], max_output_tokens=6)

    assert response.status == "incomplete"
    assert response.incomplete_details.reason == "max_output_tokens"
    assert [item.status for item in response.output] == ["completed", "incomplete"]


@pytest.mark.parametrize(
    ("fields", "kept"),
    [
        ({}, "content"),
        ({"reasoning": {"summary": "auto"}}, "summary"),
        ({"include": ["reasoning.encrypted_content"]}, "encrypted_content"),
    ],
)
def test_a_tool_round_trip_gives_the_prompt_of_the_same_chat(fields, kept, create, scripted):
    asked = {"instructions": "Be brief.", "tools": TOOLS, **fields}
    reasoning, message, *calls = create(EVERY_KIND, input="Weather?", **asked).output
    results = [
        {"type": "function_call_output", "call_id": call.call_id, "output": "Sunny"}
        for call in calls
    ]
    thought = reasoning.model_dump(include={"type", "id", kept})
    items = [{"role": "user", "content": "Weather?"}, thought, message, *calls, *results]

    create(["Sunny."], input=items, **asked)

    chat = tool_round_trip([call.call_id for call in calls])
    assert last_prompt(scripted) == chat_prompt(scripted, chat, tools=CHAT_TOOLS)


def test_parallel_calls_can_be_turned_off(create):
    response = create(CALLS, tools=TOOLS, parallel_tool_calls=False)

    assert [call.arguments for call in response.output] == ['{"city": "Oslo"}']


def test_structured_output_is_parsed_by_the_sdk(create, scripted):
    class Place(BaseModel):
        city: str

    response = create(['{"city":', ' "Oslo"}'], text_format=Place)

    assert response.output_parsed == Place(city="Oslo")
    assert scripted.engine.events("requests")[-1]["json_schema"]["required"] == ["city"]


def test_logprobs_are_those_of_the_answer(create):
    response = create([*THINKING, "Hi", " there"], top_logprobs=2)

    logprobs = response.output[1].content[0].logprobs
    assert [(each.token, len(each.top_logprobs)) for each in logprobs] == [("Hi", 2), (" there", 2)]


def test_a_stream_opens_and_closes_each_item_in_turn(scripted):
    scripted.engine.behave(pieces=["<think>Hm.</think>", "Check", "ing.", CALLS[0]])

    events = named_events(scripted.http.post(PATH, json=BODY | {"tools": TOOLS, "stream": True}))

    def item(*names):
        return ["output_item.added", *names, "output_item.done"]

    def part(stem, deltas):
        text = [f"{stem}.delta"] * deltas + [f"{stem}.done"]
        return item("content_part.added", *text, "content_part.done")

    assert [event["type"].removeprefix("response.") for event in events] == [
        *("created", "in_progress", *part("reasoning_text", 1), *part("output_text", 2)),
        *(*item("function_call_arguments.delta", "function_call_arguments.done"), "completed"),
    ]
    assert [event["sequence_number"] for event in events] == list(range(len(events)))
    done = [event["item"] for event in events if event["type"] == "response.output_item.done"]
    assert events[-1]["response"]["output"] == done


@pytest.mark.parametrize(
    "fields",
    [
        {"tools": TOOLS, "top_logprobs": 1, "instructions": "Be brief."},
        {"reasoning": {"summary": "auto"}, "include": ["reasoning.encrypted_content"]},
        {"max_output_tokens": 3, "text": {"format": {"type": "json_schema", "schema": CITY}}},
        {"tools": TOOLS, "tool_choice": {"type": "allowed_tools", "mode": "auto", "tools": TOOLS}},
    ],
)
def test_responses_and_events_match_the_description(fields, conforms, scripted):
    scripted.engine.behave(pieces=EVERY_KIND)

    conforms(scripted.post(PATH, **BODY | fields), "Response")
    for event in named_events(scripted.http.post(PATH, json=BODY | fields | {"stream": True})):
        conforms(event, "ResponseStreamEvent")


def test_the_events_of_a_failure_match_the_description(conforms, scripted):
    scripted.engine.behave(die_after=2)

    *_, error, failed = named_events(scripted.http.post(PATH, json=BODY | {"stream": True}))

    conforms(error, "ResponseErrorEvent")
    conforms(failed, "ResponseFailedEvent")
    assert (error["code"], failed["response"]["status"]) == ("engine_failed", "failed")


@pytest.mark.parametrize(
    ("fields", "param"),
    [
        ({"previous_response_id": "resp_1"}, "previous_response_id"),
        ({"conversation": "conv_1"}, "conversation"),
        ({"background": True}, "background"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "input.0"),
        ({"input": [{"id": "msg_1"}]}, "input.0"),
        ({"input": [{"type": "web_search_call", "id": "ws_1"}]}, "input.0"),
        ({"input": [{"role": "user", "content": [{"type": "input_file"}]}]}, "input.0."),
        ({"input": [{"type": "reasoning", "encrypted_content": "gAAA"}]}, "input.encrypted"),
        ({"tools": [{"type": "web_search"}]}, "tools.0"),
        ({"tool_choice": {"type": "file_search"}}, "tool_choice"),
        ({"tool_choice": {"type": "function"}}, "tool_choice.function.name"),
        ({"tool_choice": {"type": "function", "name": "other"}}, "tool_choice"),
        ({"text": {"format": {"type": "json_schema", "name": "x"}}}, "text.format"),
        ({"reasoning": {"mode": "pro"}}, "reasoning.mode"),
    ],
)
def test_what_needs_state_or_a_hosted_tool_is_refused_by_name(fields, param, scripted):
    with pytest.raises(openai.BadRequestError) as raised:
        scripted.openai.responses.create(**BODY | fields)

    assert raised.value.param.startswith(param)


def test_a_result_without_its_call_is_refused():
    result = {"type": "function_call_output", "call_id": "gone", "output": ""}

    with pytest.raises(ModelyardError, match="gone"):
        ResponsesRequest(model="bot", input=[result]).to_neutral()


def test_neutral_values_are_accepted_and_only_unknown_fields_are_named(scripted):
    neutral = {"store": True, "background": False, "previous_response_id": None, "include": []}

    response = scripted.http.post(PATH, json=BODY | neutral | {"text": {"colour": "red"}})

    assert (response.status_code, response.json()["store"]) == (200, False)
    assert response.headers[UNKNOWN_FIELDS_HEADER] == "text.colour"


def test_every_parameter_of_the_sdk_has_a_rule():
    parameters = response_create_params.ResponseCreateParamsStreaming.__annotations__

    assert (
        set(parameters) - {*ResponsesRequest.model_fields, *field_table(ResponsesRequest)} == set()
    )
