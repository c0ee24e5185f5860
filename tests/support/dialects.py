"""A server whose model reasons and calls tools on cue, for the tests of API dialects."""

import json
from contextlib import contextmanager

import anthropic

from tests.support.fake_engine import FakeEngine
from tests.support.family_templates import FAMILIES
from tests.support.servers import KEY, UNCHECKED, running

# The model decides whether it reasons, unless `enable_thinking` is set.
TEMPLATE = FAMILIES["Qwen3"].template + (
    "{% if enable_thinking is defined %}{{ '<think>' if enable_thinking else '<no>' }}{% endif %}"
)
THINKING = ["<think>", "Use", " the", " tool.", "</think>"]
CALLS = [
    f'<tool_call>{{"name": "weather", "arguments": {{"city": "{city}"}}}}</tool_call>'
    for city in ("Oslo", "Zürich")
]
CITY = {"type": "object", "properties": {"city": {"type": "string"}}, "required": ["city"]}
CHAT_TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": CITY}}]


@contextmanager
def scripted_server(folder, checkpoint):
    """Yield a server with the model `bot`. Its `engine` is the fake that serves it."""
    engine = FakeEngine(folder / "fake")
    with running(folder / "home", llama_server=engine.program, access_log=False) as yard:
        generation = {"chat_template": TEMPLATE}
        yard.client.release(checkpoint, name="bot", checks=UNCHECKED, generation=generation)
        yard.engine, yard.anthropic = engine, anthropic_for(yard)
        yield yard


def anthropic_for(yard, key=KEY):
    return anthropic.Anthropic(base_url=yard.url, api_key=key, max_retries=0)


def last_prompt(yard):
    return yard.engine.events("requests")[-1]["prompt"]


def chat_prompt(yard, messages, **fields):
    """Return the token ids of the same conversation as a chat completion."""
    rendered = yard.post("/v1/chat/completions/render", model="bot", messages=messages, **fields)
    return rendered["token_ids"]


def tool_round_trip(ids):
    """Return the chat in which the model wrote THINKING, "Checking." and CALLS, and got results."""
    calls = [
        {"id": id, "function": {"name": "weather", "arguments": json.dumps({"city": city})}}
        for id, city in zip(ids, ("Oslo", "Zürich"), strict=True)
    ]
    reply = {"content": "Checking.", "reasoning_content": "Use the tool.", "tool_calls": calls}
    return [
        {"role": "system", "content": "Be brief."},
        {"role": "user", "content": "Weather?"},
        {"role": "assistant", **reply},
        *({"role": "tool", "tool_call_id": id, "content": "Sunny"} for id in ids),
    ]


def named_events(response):
    """Return a stream's events, each of which must be named for its type."""
    events = []
    for frame in response.text.removesuffix("\n\n").split("\n\n"):
        name, data = frame.split("\n")
        events.append(json.loads(data.removeprefix("data: ")))
        assert name == f"event: {events[-1]['type']}"
    return events
