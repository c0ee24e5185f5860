"""OpenAI's client against the real engines."""

import openai
import pytest

from tests.support.servers import HELLO, UNCHECKED

DETERMINISTIC = {"seed": 3, "max_tokens": 60, "extra_body": {"ignore_eos": True}}


def text_of(reply):
    return reply.choices[0].message.content


def joined(chunks, index=0):
    return "".join(
        c.delta.content or "" for chunk in chunks for c in chunk.choices if c.index == index
    )


def test_a_chat_reply_has_openais_shape_and_names_its_release(yard, model):
    raw = yard.openai.chat.completions.with_raw_response.create(
        model=model, messages=HELLO, **DETERMINISTIC
    )

    reply = openai.types.chat.ChatCompletion.model_validate(raw.http_response.json())
    assert raw.headers["x-modelyard-release"] == f"{model}:v1"
    assert (reply.model, reply.choices[0].finish_reason, reply.usage.completion_tokens) == (
        model,
        "length",
        60,
    )
    assert reply.usage.total_tokens == reply.usage.prompt_tokens + 60


def test_the_joined_stream_is_the_plain_reply(yard, model):
    chunks = list(yard.ask(model, stream=True, **DETERMINISTIC))

    assert joined(chunks) == text_of(yard.ask(model, **DETERMINISTIC))
    assert (chunks[0].choices[0].delta.role, chunks[-1].choices[0].finish_reason) == (
        "assistant",
        "length",
    )
    assert all(chunk.usage is None for chunk in chunks)


def test_a_stream_ends_with_usage_when_asked(yard, model):
    *_, last = yard.ask(model, stream=True, stream_options={"include_usage": True}, **DETERMINISTIC)

    assert (last.choices, last.usage) == ([], yard.ask(model, **DETERMINISTIC).usage)


def test_a_stop_string_that_spans_tokens_is_left_out(yard, model):
    whole = text_of(yard.ask(model, **DETERMINISTIC))
    stop = whole[20:32]

    plain = yard.ask(model, stop=stop, **DETERMINISTIC)

    assert (text_of(plain), plain.choices[0].finish_reason) == (whole.partition(stop)[0], "stop")
    assert joined(yard.ask(model, stop=[stop], stream=True, **DETERMINISTIC)) == text_of(plain)


def test_n_above_the_slot_count_returns_and_counts_every_reply(yard, model):
    reply = yard.ask(model, n=6, **DETERMINISTIC)

    assert [choice.index for choice in reply.choices] == list(range(6))
    assert len({choice.message.content for choice in reply.choices}) == 6
    assert reply.usage.completion_tokens == 360


def test_newer_openai_field_names_behave_like_the_older_ones(yard, model):
    parts = [{"type": "text", "text": "Hello!"}]
    newer = [{"role": "developer", "content": "Be brief."}, {"role": "user", "content": parts}]

    a = yard.ask(model, messages=newer, max_tokens=None, max_completion_tokens=5, temperature=0)
    b = yard.ask(
        model,
        messages=[{"role": "system", "content": "Be brief."}, *HELLO],
        max_tokens=5,
        temperature=0,
    )

    assert (text_of(a), a.usage) == (text_of(b), b.usage)


def test_log_probabilities_come_in_each_routes_shape(yard, model):
    forced = {"logit_bias": {"400": 100}, "max_tokens": 3}

    chat = yard.ask(model, logprobs=True, top_logprobs=2, **forced).choices[0]
    plain = yard.openai.completions.create(model=model, prompt="Hi", logprobs=1, **forced).choices[
        0
    ]

    assert "".join(token.token for token in chat.logprobs.content) == chat.message.content
    assert [len(token.top_logprobs) for token in chat.logprobs.content] == [2, 2, 2]
    assert "".join(plain.logprobs.tokens) == plain.text
    assert plain.logprobs.text_offset == [n * len(plain.text) // 3 for n in range(3)]


def test_completions_take_text_ids_and_several_prompts(yard, model):
    def complete(prompt, **request):
        return yard.openai.completions.create(
            model=model, prompt=prompt, **DETERMINISTIC, **request
        )

    one, several = complete("Hi"), complete(["Bye", "Hi"], echo=True)

    assert [choice.text for choice in several.choices][1] == "Hi" + one.choices[0].text
    assert (
        "".join(chunk.choices[0].text for chunk in complete("Hi", stream=True))
        == one.choices[0].text
    )
    assert complete([1, 300, 301]).usage.prompt_tokens == 3


def test_a_reply_stops_at_the_context_limit(yard, model):
    reply = yard.ask(model, max_tokens=10**6, extra_body={"ignore_eos": True})

    assert (reply.choices[0].finish_reason, reply.usage.total_tokens) == ("length", 256)


def test_models_lists_what_can_be_called(yard, model):
    assert {model, f"{model}:v1"} <= {model.id for model in yard.openai.models.list()}
    assert yard.openai.models.retrieve(model).release == f"{model}:v1"


def test_a_releases_settings_are_defaults_and_its_input_limit_is_not(yard, tiny, name):
    yard.client.release(
        tiny(), name=name, checks=UNCHECKED, generation={"max_tokens": 2, "max_input_tokens": 30}
    )
    extra = {"ignore_eos": True, "max_input_tokens": 200}

    assert yard.ask(name, max_tokens=None, extra_body=extra).usage.completion_tokens == 2
    assert yard.ask(name, max_tokens=5, extra_body=extra).usage.completion_tokens == 5
    with pytest.raises(openai.BadRequestError, match="max_input_tokens is 30"):
        yard.ask(name, messages=HELLO * 9, extra_body=extra)


@pytest.mark.parametrize(
    ("request_", "status", "code", "message"),
    [
        ({"model": "nobody"}, 404, "model_not_found", "nobody has no live release"),
        ({"model": "on-llamacpp:v9"}, 404, "model_not_found", "is not serving"),
        (
            {"messages": [{"role": "user", "content": "x " * 512}]},
            400,
            "context_length_exceeded",
            "tokens, and the context holds 256",
        ),
        (
            {"messages": [{"role": "user", "content": "x" * 10**6}]},
            400,
            "context_length_exceeded",
            "characters",
        ),
        ({"messages": []}, 400, "invalid_request", "'messages' cannot be"),
        (
            {"messages": [{"role": "user", "content": [{"type": "image_url"}]}]},
            400,
            "invalid_request",
            "content.0.type",
        ),
        ({"temperature": 3}, 400, "invalid_request", "'temperature' cannot be 3"),
        ({"n": 17}, 400, "invalid_request", "16"),
        (
            {"tools": [{"type": "function", "function": {"name": "f"}}]},
            400,
            "unsupported",
            "'tools'",
        ),
        ({"tool_choice": "required"}, 400, "invalid_request", "'tool_choice'"),
        (
            {"response_format": {"type": "json_schema"}},
            400,
            "invalid_request",
            "response_format.json_schema",
        ),
    ],
)
@pytest.mark.parametrize("stream", [False, True])
def test_a_bad_request_gets_its_status_in_openais_shape(
    request_, status, code, message, stream, yard, model
):
    with pytest.raises(openai.APIStatusError) as raised:
        yard.ask(**{"model": model, "stream": stream} | request_)

    assert (raised.value.status_code, raised.value.code, raised.value.type) == (
        status,
        code,
        "invalid_request_error",
    )
    assert message in raised.value.body["message"]


@pytest.mark.parametrize("prompt", [[], [[]], [99999], [-1], [2**70], [""] * 17])
def test_an_invalid_prompt_is_a_400(prompt, yard, model):
    assert (
        yard.http.post("/v1/completions", json={"model": model, "prompt": prompt}).status_code
        == 400
    )


@pytest.mark.parametrize("body", [b"", b"{", b"[]", b"\xff", b'{"model": "\\ud800"}'])
@pytest.mark.parametrize("path", ["/v1/chat/completions", "/api/releases"])
def test_a_malformed_body_is_a_400(body, path, yard):
    response = yard.http.post(path, content=body, headers={"Content-Type": "application/json"})

    assert (response.status_code, response.json()["error"]["code"]) == (400, "invalid_request")
