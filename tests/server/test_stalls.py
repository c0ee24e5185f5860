"""No request can hold up another, and a passing fault passes. The timings are in a benchmark."""

import asyncio
import errno
import json
import os
import socket
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from urllib.parse import urlsplit

import openai
import psutil
import pytest

from modelyard import ModelyardError
from modelyard.core import isolation
from modelyard.schemas.generation import MAX_MESSAGES
from modelyard.server import bodies
from modelyard.serving import structured_output, template
from modelyard.serving.prompter import Prompter
from modelyard.serving.replica_manager import ReplicaManager
from modelyard.serving.template import ChatTemplate
from tests.support.fake_engine import FakeEngine
from tests.support.servers import HELLO, KEY, UNCHECKED, engines_of, running

NESTED_LOOPS = "{% for a in range(99999) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
DOUBLING = (
    "{% set n = namespace(s='x') %}{% for _ in range(40) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
)


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("stalls") / "fake")


@pytest.fixture(scope="module")
def server(engine, tiny):
    settings = {"llama_server": engine.program, "access_log": False, "slow_client_seconds": 0.5}
    with running(engine.folder.parent / "home", **settings) as yard:
        generation = {"truncate": True}
        yard.client.release(tiny(), name="one", slots=16, generation=generation, checks=UNCHECKED)
        yield yard


@pytest.fixture
def release(server, tiny, name):
    return lambda **keys: server.client.release(tiny(), name=name, checks=UNCHECKED, **keys)


@pytest.mark.parametrize(
    ("source", "seconds", "limit"),
    [
        ("{{ 7 ** (4 * 10**8) }}", 0.1, "CPU time"),
        (NESTED_LOOPS, 0.1, "CPU time"),
        (DOUBLING, 60, "memory"),
        ("{{ messages[0].content * 10**7 }}", 60, "characters"),
    ],
    ids=["power", "loops", "doubling", "output"],
)
def test_a_template_is_stopped_at_its_limits(source, seconds, limit, monkeypatch):
    monkeypatch.setattr(template, "MAX_TEMPLATE_SECONDS", seconds)

    with pytest.raises(ModelyardError, match=limit):
        ChatTemplate(source, {}).render(HELLO)
    assert ChatTemplate("{{ messages | length }}", {}).render(HELLO) == "1"


@pytest.mark.parametrize(
    "source", ["{{ 7 ** 400000000 }}", "{{ x }}" * 30_000], ids=["power", "size"]
)
def test_a_template_that_cannot_be_compiled_in_the_limits_is_refused(source, release, monkeypatch):
    monkeypatch.setattr(template, "MAX_TEMPLATE_SECONDS", 0.1)

    with pytest.raises(ModelyardError, match=r"The chat template (needs|is) over"):
        release(generation={"chat_template": source})


def test_a_helper_is_reused_unless_a_template_ran_long_enough_to_lower_its_priority():
    slow_to_compile = "{% if messages %}{{ messages[0].content | trim }}{% endif %}" * 600
    slow_to_render = "{% for a in range(300) %}{% for b in range(99999) %}{% endfor %}{% endfor %}"
    helpers = [isolation.call_isolated(1, os.getpid)]

    for source in (slow_to_compile, slow_to_render):
        with suppress(ModelyardError):
            ChatTemplate(source, {}).render(HELLO)
        helpers.append(isolation.call_isolated(1, os.getpid))

    assert helpers[0] == helpers[1] != helpers[2]


def test_a_helper_ends_quietly_if_the_server_dies_in_the_middle_of_a_message(capfd):
    helper = isolation._Helper()
    os.write(helper.connection.fileno(), (100).to_bytes(4) + b"less than was announced")

    assert (helper.close(), capfd.readouterr().err) == (0, "")


def test_a_helper_process_that_was_killed_is_replaced():
    psutil.Process(isolation.call_isolated(1, os.getpid)).kill()

    assert isolation.call_isolated(1, abs, -1) == 1


def test_one_keys_costly_requests_hold_up_no_other(server, name, monkeypatch):
    started, proceed, call = threading.Event(), threading.Event(), structured_output.call_isolated

    def compile_slowly(seconds, function, schema):
        if "slow" in schema:
            started.set()
            proceed.wait()
        return call(seconds, function, schema)

    def ask(client, schema):
        format = {"type": "json_schema", "json_schema": {"name": "reply", "schema": schema}}
        body = {"model": "one", "messages": HELLO, "response_format": format}
        return client.post("/chat/completions/render", body=body, cast_to=object)

    monkeypatch.setattr(structured_output, "call_isolated", compile_slowly)
    other = server.openai_for(server.client.create_key(name).key)
    with ThreadPoolExecutor(40) as threads:
        costly = [threads.submit(ask, server.openai, {"slow": n}) for n in range(40)]
        try:
            assert started.wait(60)
            assert server.http.get("/readyz").is_success
            assert server.client.show("one").live
            assert ask(other.with_options(timeout=60), {"type": "object"})["prompt"]
        finally:
            proceed.set()
    assert all(each.result()["prompt"] for each in costly)


def test_a_client_that_stops_reading_is_dropped_and_its_slots_are_freed(server, engine):
    engine.behave(pieces=["x" * 200] * 400)
    (replica,), address = engines_of(server.home), urlsplit(server.url)
    keys = {"n": 16, "logprobs": True, "top_logprobs": 20, "stream": True}
    body = json.dumps({"model": "one", "messages": HELLO, **keys})
    head = f"Host: a\r\nAuthorization: Bearer {KEY}\r\nContent-Length: {len(body)}"

    with socket.create_connection((address.hostname, address.port)) as idle:
        idle.sendall(f"POST /v1/chat/completions HTTP/1.1\r\n{head}\r\n\r\n{body}".encode())
        assert idle.recv(12) == b"HTTP/1.1 200"
        assert server.ask("one", timeout=60).choices[0].message.content

    assert engines_of(server.home) == [replica]
    engine.behave()


@pytest.mark.parametrize(
    "request_",
    [
        {"messages": [{"role": "user", "content": "word " * 1_400_000 + "END"}]},
        {"messages": [{"role": "user", "content": "word " * 340 + "END"}] * 4000},
        {"prompt": "word " * 1_400_000 + "END"},
    ],
    ids=["one message", "many messages", "text"],
)
def test_truncation_tokenizes_in_proportion_to_the_window(request_, server, engine, monkeypatch):
    tokenized = []
    for method in ("tokenize", "token_starts"):
        real = getattr(Prompter, method)

        def counted(self, text, real=real, **options):
            tokenized.append(len(text))
            return real(self, text, **options)

        monkeypatch.setattr(Prompter, method, counted)
    path = "/v1/completions" if "prompt" in request_ else "/v1/chat/completions"

    reply = server.post(path, model="one", max_tokens=1, **request_)

    assert sum(tokenized) < 300_000
    assert reply["truncated"]["tokens"] > 1_000_000
    assert 0.7 < reply["usage"]["prompt_tokens"] / server.client.show("one").context <= 0.75


def test_too_many_messages_are_refused_without_being_parsed_in_the_server(server, monkeypatch):
    isolated, call = [], bodies.call_isolated
    monkeypatch.setattr(bodies, "call_isolated", lambda *a: isolated.append(1) or call(*a))
    messages = [{"role": "user", "content": "a"}] * 200_000

    response = server.http.post("/v1/chat/completions", json={"model": "one", "messages": messages})

    assert (response.status_code, isolated) == (400, [1])
    assert f"{MAX_MESSAGES:,}" in response.json()["error"]["message"]


def test_a_large_response_is_the_same_when_it_is_encoded_in_pieces():
    value = {"a": [{"b": [{"c": "é", "d": [0.5, None]}] * 99}], "e": [], "f": {}}

    whole, pieces = (asyncio.run(bodies.json_response(lambda: value, n)) for n in (0, 10**6))

    assert pieces.body == whole.body


def test_a_failure_to_load_the_tokenizer_is_not_cached(server, release, monkeypatch):
    id = release().id
    with monkeypatch.context() as patch:
        patch.setattr(ReplicaManager, "endpoint", lambda *_: 1 / 0)
        with pytest.raises(openai.InternalServerError):
            server.ask(id)

    assert server.served_by(id) == id


@pytest.mark.parametrize("step", ["connect", "fetch_artifact"])
def test_a_replica_starts_once_a_full_disk_has_room_again(step, release, monkeypatch):
    real, failures = getattr(ReplicaManager, step), [OSError(errno.ENOSPC, "No space")]

    def fail_once(*arguments):
        if failures:
            raise failures.pop()
        return real(*arguments)

    monkeypatch.setattr(ReplicaManager, step, fail_once)

    assert (release(slots=len(step)).status, failures) == ("deployed", [])
