"""What the gateway does around a request is the same in every dialect, seen through its SDK."""

from typing import ClassVar, NamedTuple

import anthropic
import openai
import pytest
from prometheus_client.parser import text_string_to_metric_families

from tests.support.batches import ended, lines_of, submit
from tests.support.dialects import TEMPLATE, anthropic_for
from tests.support.servers import HELLO, KEY, UNCHECKED, eventually

API_ERRORS = (openai.APIError, anthropic.APIError)
YES_OR_NO = {
    "type": "object",
    "properties": {"ok": {"type": "boolean"}},
    "required": ["ok"],
    "additionalProperties": False,
}


class Reply(NamedTuple):
    id: str
    text: str
    tokens: tuple[int, int]


class Dialect:
    """Asks "Hello!" greedily. A streamed reply is put together by the SDK's own accumulator."""

    stream_options: ClassVar = {}

    def __init__(self, yard, key=KEY):
        self.openai, self.anthropic = yard.openai_for(key), anthropic_for(yard, key)

    def ask(self, model="bot", *, stream=False, limit=4, user="ada", **options):
        body = self.body(model, limit, user) | {"extra_body": {"temperature": 0}} | options
        if not stream:
            return self.read(self.api.create(**body))
        with self.api.stream(**body, **self.stream_options) as events:
            return self.read(self.accumulate(events))


class Chat(Dialect):
    path = "/v1/chat/completions"
    stream_options: ClassVar = {"stream_options": {"include_usage": True}}
    api = property(lambda self: self.openai.chat.completions)

    def body(self, model, limit, user):
        return {"model": model, "messages": HELLO, "max_tokens": limit, "user": user}

    def accumulate(self, events):
        return events.until_done().current_completion_snapshot

    def read(self, reply):
        tokens = reply.usage.prompt_tokens, reply.usage.completion_tokens
        return Reply(reply.id, reply.choices[0].message.content, tokens)


class Responses(Dialect):
    path = "/v1/responses"
    api = property(lambda self: self.openai.responses)

    def body(self, model, limit, user):
        return {"model": model, "input": "Hello!", "max_output_tokens": limit, "user": user}

    def accumulate(self, events):
        return list(events)[-1].response

    def read(self, reply):
        tokens = reply.usage.input_tokens, reply.usage.output_tokens
        return Reply(reply.id, reply.output_text, tokens)


class Messages(Dialect):
    path = "/v1/messages"
    api = property(lambda self: self.anthropic.messages)

    def body(self, model, limit, user):
        metadata = {"user_id": user}
        return {"model": model, "messages": HELLO, "max_tokens": limit, "metadata": metadata}

    def accumulate(self, events):
        return events.get_final_message()

    def read(self, reply):
        tokens = reply.usage.input_tokens, reply.usage.output_tokens
        return Reply(reply.id, reply.content[0].text, tokens)


@pytest.fixture(params=[Chat, Responses, Messages])
def kind(request):
    return request.param


@pytest.fixture
def dialect(kind, scripted):
    return kind(scripted)


@pytest.fixture(params=[False, True], ids=["whole", "streamed"])
def stream(request):
    return request.param


def refusal(dialect, **options):
    with pytest.raises(API_ERRORS) as raised:
        dialect.ask(**options)
    return raised.value.status_code, raised.value.response.json()["error"]["code"]


def metric(yard, name):
    families = text_string_to_metric_families(yard.http.get("/metrics").text)
    samples = (sample for family in families for sample in family.samples)
    return sum(s.value for s in samples if s.name == name and s.labels["release"] == "bot:v1")


def test_the_engine_gets_the_same_request(dialect, stream, scripted):
    expected = Chat(scripted).ask(stream=stream)

    reply = dialect.ask(stream=stream)

    *_, of_chat, of_dialect = scripted.engine.events("requests")
    assert of_dialect | {"traceparent": ""} == of_chat | {"traceparent": ""}
    assert (reply.text, reply.tokens) == (expected.text, expected.tokens)


def test_a_key_must_be_valid_and_may_be_limited_to_other_models(kind, scripted, name):
    limited = scripted.client.create_key(name, models=["other"]).key

    assert refusal(kind(scripted, "wrong")) == (401, "invalid_api_key")
    assert refusal(kind(scripted, limited)) == (404, "model_not_found")


def test_a_key_has_one_quota_for_all_dialects(kind, scripted, name):
    key = scripted.client.create_key(name, requests_per_minute=1).key
    Chat(scripted, key).ask()

    assert refusal(kind(scripted, key)) == (429, "rate_limit_exceeded")


def test_tokens_are_counted_in_the_metrics(dialect, stream, scripted):
    def totals():
        return [metric(scripted, f"modelyard_{n}_tokens_total") for n in ("prompt", "completion")]

    before = totals()

    reply = dialect.ask(stream=stream)

    expected = [old + new for old, new in zip(before, reply.tokens, strict=True)]
    assert eventually(lambda: totals() == expected, seconds=10)


@pytest.fixture(scope="module")
def with_canary(_scripted, long_checkpoint):
    """A model whose conversations are captured, and whose canary writes five tokens, not four."""
    live, canary = _scripted.client.variants(long_checkpoint, "split", 2)
    _scripted.client.promote(live)
    _scripted.client.promote(canary, share=50)
    _scripted.client.set_policy("split", capture={"share": 1})
    return "split"


def test_a_user_stays_on_the_same_side_of_a_canary(dialect, with_canary, scripted):
    def release_for(dialect, user):
        response = dialect.api.with_raw_response.create(**dialect.body(with_canary, 1, user))
        return response.headers["x-modelyard-release"]

    chat, users = Chat(scripted), [f"user-{number}" for number in range(16)]

    releases = [release_for(dialect, user) for user in users]

    assert releases == [release_for(chat, user) for user in users]
    assert len(set(releases)) == 2


def test_a_reply_is_captured_and_its_id_takes_feedback(
    dialect, stream, with_canary, scripted, name
):
    arena = scripted.client.arena
    reply = dialect.ask(with_canary, stream=stream, user=name)

    (remark,) = arena.feedback(reply.id, thumb="up")

    (captured,) = (each for each in arena.captures(with_canary) if each.reply == remark.reply)
    assert (captured.messages, captured.content) == (HELLO, reply.text)
    assert arena.forget(user=name).conversations == 1


def test_generation_ends_when_the_client_disconnects(dialect, stream, scripted):
    scripted.engine.behave(token_delay=0.02)
    before = len(scripted.engine.events("abandoned"))
    body = dialect.body("bot", 900, "ada")

    if stream:
        with dialect.api.stream(**body) as events:
            next(iter(events))
    else:
        with pytest.raises((openai.APITimeoutError, anthropic.APITimeoutError)):
            dialect.api.create(**body, timeout=1)

    assert eventually(lambda: len(scripted.engine.events("abandoned")) > before, seconds=10)


def test_the_sdk_raises_when_a_stream_fails(dialect, scripted):
    scripted.engine.behave(die_after=2)

    with pytest.raises(API_ERRORS) as raised:
        dialect.ask(stream=True)

    assert "engine_failed" in str(raised.value.body)


def test_a_batch_gives_the_same_reply_and_the_same_error(dialect, scripted):
    body = dialect.body("bot", 4, "ada") | {"temperature": 0}
    bodies = [body, body | {"temperature": 9}]
    reply, error = (scripted.http.post(dialect.path, json=each).json() for each in bodies)

    batch = ended(scripted.openai, submit(scripted.openai, bodies, dialect.path))

    (answer,) = lines_of(scripted.openai, batch.output_file_id)
    (failure,) = lines_of(scripted.openai, batch.error_file_id)
    assert answer["response"]["body"].keys() == reply.keys()
    assert answer["response"]["body"]["usage"] == reply["usage"]
    assert failure["response"]["body"] == error


@pytest.fixture(scope="module")
def on_llama_cpp(yard, long_checkpoint):
    generation = {"chat_template": TEMPLATE}
    return yard.client.release(
        long_checkpoint, name="dialects", checks=UNCHECKED, generation=generation
    ).id


def test_a_real_engine_gives_every_dialect_the_same_reply(stream, on_llama_cpp, yard):
    chat, *others = (
        kind(yard).ask(on_llama_cpp, stream=stream, limit=8) for kind in (Chat, Responses, Messages)
    )

    assert chat.text
    assert [(each.text, each.tokens) for each in others] == [(chat.text, chat.tokens)] * 2


def test_a_real_engine_makes_a_required_call(on_llama_cpp, yard):
    tool = {"type": "function", "name": "check", "parameters": YES_OR_NO}

    response = yard.openai.responses.create(
        **Responses(yard).body(on_llama_cpp, 500, "ada"), tools=[tool], tool_choice="required"
    )
    message = anthropic_for(yard).messages.create(
        **Messages(yard).body(on_llama_cpp, 500, "ada"),
        tools=[{"name": "check", "input_schema": YES_OR_NO}],
        tool_choice={"type": "any"},
    )

    assert response.output[0].arguments in ('{"ok": true}', '{"ok": false}')
    assert message.content[0].input in ({"ok": True}, {"ok": False})


def test_a_real_engine_answers_once_its_thinking_budget_is_spent(on_llama_cpp, yard):
    message = anthropic_for(yard).messages.create(
        **Messages(yard).body(on_llama_cpp, 60, "ada"),
        thinking={"type": "enabled", "budget_tokens": 10},
        extra_body={"temperature": 0},
    )

    assert [block.type for block in message.content] == ["thinking", "text"]
    # llama.cpp holds back tokens that end inside a character, which a random model often samples.
    assert 10 <= message.usage.output_tokens_details.thinking_tokens < 15
