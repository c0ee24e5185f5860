"""The gateway in front of an engine that is slow, busy or dying."""

import asyncio
import socket
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

import aiohttp
import httpx2
import openai
import pytest

from modelyard.server import recording
from tests.support.fake_engine import FakeEngine
from tests.support.servers import HELLO, KEY, UNCHECKED, engines_of, eventually, running, statuses

REQUEST = {"model": "one", "messages": HELLO, "max_tokens": 200}


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("faults") / "fake")


@pytest.fixture(scope="module")
def server(engine, tiny):
    with running(engine.folder.parent / "home", llama_server=engine.program) as yard:
        yard.client.release(tiny(), name="one", slots=1, checks=UNCHECKED)
        yield yard


@pytest.fixture(autouse=True)
def _reset_engine(engine, server):
    engine.behave()
    server.ask("one")
    for kind in ("requests", "abandoned"):
        (engine.folder / kind).unlink(missing_ok=True)
    yield
    engine.behave()


@pytest.mark.parametrize("stream", [False, True])
def test_generation_ends_when_the_client_disconnects(stream, engine, server):
    engine.behave(token_delay=0.1)

    if stream:
        with server.ask(**REQUEST, stream=True) as chunks:
            next(chunks)
    else:
        with pytest.raises(httpx2.ReadTimeout):
            server.http.post("/v1/chat/completions", json=REQUEST, timeout=1)

    assert eventually(lambda: engine.events("abandoned"), seconds=10)
    assert server.ask("one", max_tokens=1).usage.completion_tokens == 1


def test_a_client_that_leaves_while_sending_its_body_is_no_server_error(server, monkeypatch):
    outcomes = []
    monkeypatch.setattr(recording, "_annotate_span", lambda _, __, r: outcomes.append(r.outcome))
    head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: a\r\nAuthorization: Bearer {KEY}\r\n"

    with socket.create_connection(("127.0.0.1", server.http.base_url.port)) as connection:
        connection.sendall(f"{head}Content-Length: 99\r\n\r\n{{".encode())

    eventually(lambda: set(outcomes) - {"ok"})
    assert outcomes[-1] == "client_left"


def test_a_client_that_leaves_the_queue_never_reaches_the_engine(engine, server):
    engine.behave(hold=1)
    with server.ask(**REQUEST, stream=True) as chunks:
        with pytest.raises(httpx2.ReadTimeout):
            server.http.post("/v1/chat/completions", json=REQUEST, timeout=0.5)
        server.http.get("/readyz")
        engine.behave()
        list(chunks)
    server.ask("one")

    assert [request["n_predict"] for request in engine.events("requests")] == [200, 8]


async def test_concurrent_requests_past_the_queue_limit_get_a_429(engine, server):
    engine.behave(hold=0)
    seen = Counter()

    async def ask(session):
        async with session.post(
            "/v1/chat/completions", json=REQUEST | {"max_tokens": 2}
        ) as response:
            seen[
                response.status,
                response.headers.get("Retry-After"),
                "error" in await response.json(),
            ] += 1

    connector = aiohttp.TCPConnector(limit=0)
    async with aiohttp.ClientSession(
        server.url, headers={"Authorization": f"Bearer {KEY}"}, connector=connector
    ) as session:
        requests = asyncio.gather(*(ask(session) for _ in range(200)))
        await asyncio.to_thread(eventually, lambda: seen.total() >= 167)
        assert (await session.get("/healthz")).status == 200
        engine.behave()
        await requests

    assert seen == {(200, None, False): 33, (429, "1", True): 167}


def test_an_engine_that_dies_in_mid_stream_gives_an_error_and_restarts(engine, server):
    engine.behave(die_after=3)

    with pytest.raises(openai.APIError, match="The engine"):
        list(server.ask(**REQUEST, stream=True))
    engine.behave()

    assert server.ask("one").usage.completion_tokens == 8
    assert eventually(lambda: any("status 70" in line.text for line in server.client.logs("one")))


def test_a_request_waits_for_a_replica_that_is_slow_to_restart(engine, server):
    engine.behave(start_delay=1.5)
    (replica,) = engines_of(engine.folder)
    replica.kill()

    assert server.ask("one").usage.completion_tokens == 8


def test_switching_and_tearing_down_the_live_release_drops_no_request(engine, server, tiny):
    old = server.client.release(tiny(), name="two", slots=2, checks=UNCHECKED)
    engine.behave(hold=5)
    request = REQUEST | {"model": "two"}
    with ThreadPoolExecutor(4) as pool:
        replies = [
            pool.submit(server.http.post, "/v1/chat/completions", json=request) for _ in range(4)
        ]
        eventually(lambda: len(engine.events("requests")) == 2)  # and two are queued
        new = server.client.release(tiny(), name="two", slots=3, checks=UNCHECKED)
        server.client.teardown(old.id)
        assert server.served_by("two") == new.id
        engine.behave()

    for reply in (future.result() for future in replies):
        assert (
            reply.headers["x-modelyard-release"],
            reply.json()["usage"]["completion_tokens"],
        ) == (old.id, 200)
    assert eventually(lambda: len(engines_of(engine.folder)) == 2)
    server.client.teardown(new.id)
    eventually(lambda: len(engines_of(engine.folder)) == 1)


def test_a_release_serves_only_admins_until_it_passes_its_checks(engine, server, tiny):
    user = server.openai_for(server.client.create_key("user").key)
    engine.behave(hold=10)
    checks = {"fidelity": {"enabled": False}, "stress": {"max_latency": 600}}
    id = server.client.release(tiny(), name="three", slots=2, wait=False, checks=checks).id
    eventually(
        lambda: (
            statuses(server.client.show(id))["stress"] == "running" and engine.events("requests")
        )
    )

    assert server.served_by(id) == id
    assert id not in [model.id for model in user.models.list()]
    with pytest.raises(openai.NotFoundError):
        user.chat.completions.create(model=id, messages=HELLO)
    engine.behave()
    assert server.client.wait(id).checks["stress"].metrics["live_requests"] == 1
    assert user.chat.completions.create(model=id, messages=HELLO, max_tokens=1).choices
    server.client.teardown(id)
