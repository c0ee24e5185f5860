"""Replies against OpenAI's published description of its API."""

import json
from functools import cache

import pytest
import yaml
from jsonschema import Draft202012Validator, ValidationError

from tests.support.servers import HELLO, UNCHECKED


@cache
def _components(file):
    def with_nulls(node):
        """The description still has OpenAPI 3.0's `nullable` in places."""
        if isinstance(node, list):
            return [with_nulls(item) for item in node]
        if not isinstance(node, dict):
            return node
        node = {key: with_nulls(value) for key, value in node.items()}
        return {"anyOf": [node, {"type": "null"}]} if node.get("nullable") is True else node

    return with_nulls(yaml.load(file.read_bytes(), yaml.CSafeLoader)["components"])


@pytest.fixture
def conforms(outside_data):
    components = _components(outside_data / "openai-openapi" / "openapi.yaml")

    def validate(reply, name):
        schema = {"$ref": f"#/components/schemas/{name}", "components": components}
        Draft202012Validator(schema).validate(reply)
        with pytest.raises(ValidationError):
            Draft202012Validator(schema).validate({})

    return validate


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
