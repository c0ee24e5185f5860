"""Replies against OpenAI's published description of its API."""

import json

import pytest

from tests.support.servers import HELLO, UNCHECKED


def events(response):
    *data, done = (line[6:] for line in response.text.splitlines() if line)
    assert done == "[DONE]"
    return [json.loads(text) for text in data]


@pytest.mark.parametrize("forced", [False, True])
def test_chat_replies_and_chunks(forced, conforms, yard, tiny, name):
    template = {"chat_template": "{# <tool_call> #}{{ messages[0].content }}"}
    yard.client.release(tiny(), name=name, checks=UNCHECKED, generation=template)
    body = {"model": name, "messages": HELLO, "n": 2, "logprobs": True, "top_logprobs": 2}
    if forced:
        tools = [{"type": "function", "function": {"name": "f"}}]
        body |= {"tools": tools, "tool_choice": "required"}
    streamed = body | {"stream": True, "stream_options": {"include_usage": True}}

    conforms(
        yard.http.post("/v1/chat/completions", json=body).json(), "CreateChatCompletionResponse"
    )
    for chunk in events(yard.http.post("/v1/chat/completions", json=streamed)):
        conforms(chunk, "CreateChatCompletionStreamResponse")


def test_completions_models_and_errors(conforms, yard, model):
    body = {"model": model, "prompt": ["a", "b"], "logprobs": 2, "max_tokens": 5}

    conforms(yard.http.post("/v1/completions", json=body).json(), "CreateCompletionResponse")
    conforms(yard.http.get("/v1/models").json(), "ListModelsResponse")
    conforms(yard.http.get(f"/v1/models/{model}").json(), "Model")
    conforms(yard.http.post("/v1/completions", json={}).json(), "ErrorResponse")


def test_moderations(conforms, yard):
    conforms(yard.post("/v1/moderations", input=["a", "b"]), "CreateModerationResponse")
