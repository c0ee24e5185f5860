"""Flows, in their own processes, calling a model on the fake engine."""

import json
from concurrent.futures import ThreadPoolExecutor

import httpx2
import pytest

from modelyard import Client, ModelyardError
from tests.support.fake_engine import FakeEngine
from tests.support.servers import UNCHECKED, eventually, running, spawned

JOINING = """
import asyncio, os
from modelyard import ModelyardError, OverloadedError

async def flow(request, models):
    async def ask(model):
        try:
            return await models.chat(model, [{"role": "user", "content": "Hi"}], max_tokens=2)
        except OverloadedError as error:
            if request.get("careless"):
                raise
            with open(request["marker"], "a"):
                return f"busy for {error.retry_after}"
        except ModelyardError as error:
            return error.code

    if "refuse" in request:
        raise ValueError("no thanks")
    if "spy" in request:
        return {"headers": models._headers, "env": list(os.environ)}
    if "say" in request:
        print(request["say"])
        await models.embed(request["models"][0], ["Hi"])
    return await asyncio.gather(*map(ask, request["models"]))
"""
LATE = """
import asyncio, os

async def flow(request, models):
    open(request["gate"], "w").close()
    while os.path.exists(request["gate"]):
        await asyncio.sleep(0.05)
    return await models.chat("declared", [{"role": "user", "content": "Hi"}], max_tokens=2)
"""
OWN_MODEL = """
import time
import numpy as np

SIZES = []

def predict(requests):
    SIZES.append(len(requests))
    time.sleep(0.05)
    return [{"inverse": np.float32(1 / r["x"]), "sizes": list(SIZES)} for r in requests]
"""


@pytest.fixture(scope="module")
def engine(tmp_path_factory):
    return FakeEngine(tmp_path_factory.mktemp("flows") / "fake")


@pytest.fixture(scope="module")
def server(engine, tiny):
    (file := engine.folder / "joining.py").write_text(JOINING, encoding="utf-16")
    with running(
        engine.folder.parent / "home", llama_server=engine.program, access_log=False
    ) as yard:
        for name in ("declared", "other"):
            yard.client.release(tiny(), name=name, slots=1, checks=UNCHECKED)
        yard.client.release(file, flow={"models": ["declared"]})
        yield yard


def test_one_trace_covers_a_fan_out_that_reaches_only_the_declared_models(server, engine):
    response = server.http.post(
        "/v1/flows/joining", json={"models": ["declared", "declared:v1", "other"]}
    )

    *replies, refused = response.json()
    assert ([reply.count(" t") for reply in replies], refused) == ([2, 2], "model_not_found")
    assert response.headers["x-modelyard-release"] == "joining:v1"
    traces = [request["traceparent"].split("-")[1] for request in engine.events("requests")]
    assert traces == [response.headers["x-request-id"]] * 2


def test_a_flow_gets_only_one_key_which_expires_with_the_request(server):
    spied = server.post("/v1/flows/joining", spy=True)

    assert httpx2.get(f"{server.url}/v1/models", headers=spied["headers"]).status_code == 401
    assert not [
        name for name in spied["env"] if name.startswith(("MODELYARD_", "REPLICA_", "HF_TOKEN"))
    ]


def test_an_overloaded_model_is_a_typed_error_and_if_uncaught_a_429(server, engine, tmp_path):
    overload = {"models": ["declared"] * 34, "marker": str(tmp_path / "refused")}
    engine.behave(hold=0)
    with ThreadPoolExecutor() as pool:
        careful = pool.submit(server.post, "/v1/flows/joining", **overload)
        eventually((tmp_path / "refused").exists)
        careless = server.http.post("/v1/flows/joining", json=overload | {"careless": True})
        engine.behave()

    assert careful.result().count("busy for 1") == 1
    assert (careless.status_code, careless.headers["Retry-After"]) == (429, "1")


def test_a_value_error_is_a_400_and_a_bug_names_its_line(server):
    refused = server.http.post("/v1/flows/joining", json={"refuse": True})
    broken = server.http.post("/v1/flows/joining", json={})

    assert (refused.status_code, "no thanks" in refused.text) == (400, True)
    assert (broken.status_code, broken.json()["error"]["code"]) == (500, "flow_failed")
    assert "joining.py, line 24, raised KeyError: 'models'" in broken.text
    assert eventually(
        lambda: any("line 24, in flow" in x.text for x in server.client.logs("joining"))
    )


def test_an_undeclared_model_is_named_in_the_error_and_a_flows_output_is_logged(server):
    failed = server.http.post("/v1/flows/joining", json={"say": "Here I am", "models": ["other"]})

    assert "other is not listed in the flow.models of joining:v1" in failed.text
    assert eventually(lambda: "Here I am" in [line.text for line in server.client.logs("joining")])


def test_a_function_over_a_list_is_warmed_up_and_batched(server, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODEL)
    server.client.release(tmp_path / "own.py", samples=[{"x": 1}, {"x": 2}], checks=UNCHECKED)
    warm_up = server.post("/v1/flows/own", x=1)["sizes"][:-1]

    with ThreadPoolExecutor(16) as pool:
        bad, *good = pool.map(lambda x: server.http.post("/v1/flows/own", json={"x": x}), range(16))

    assert warm_up[0] == 2
    assert (bad.status_code, "ZeroDivisionError" in bad.text) == (500, True)
    assert [r.json()["inverse"] for r in good] == pytest.approx([1 / x for x in range(1, 16)])
    assert max(server.post("/v1/flows/own", x=1)["sizes"][len(warm_up) :]) > 1


def test_a_flow_that_cannot_start_fails_its_release_with_the_line(server, tmp_path):
    (tmp_path / "own.py").write_text(OWN_MODEL)

    release = server.client.release(tmp_path / "own.py", name="unwarmed", samples=[{"y": 1}])

    assert "own.py, line 10, raised KeyError" in release.error.message
    assert release.error.as_error().exit_status == 1


@pytest.mark.parametrize(
    ("text", "keys", "message"),
    [
        ("def flow(", {}, "not valid Python"),
        ("def flow(request, models): pass", {}, "`flow` is not async"),
        ("def flows(request, models): pass", {}, "async def flow"),
        (LATE, {}, "line 8, calls 'declared', and flow.models in the spec has none"),
        (LATE, {"flow": {"models": ["other"]}}, "in the spec has other"),
        (OWN_MODEL, {"flow": {"models": ["nobody"]}}, "Release that first"),
        (OWN_MODEL, {"flow": {"models": ["joining"]}}, "whose task is flow"),
        (OWN_MODEL, {"checks": {"stress": {"max_latency": 1}}}, "no request to time"),
    ],
)
def test_an_invalid_flow_is_rejected_at_submission(text, keys, message, server, tmp_path):
    (tmp_path / "bad.py").write_text(text)

    with pytest.raises(ModelyardError, match=message):
        server.client.release(tmp_path / "bad.py", **keys)


def test_a_stopping_server_refuses_new_requests_and_answers_a_flows_calls(fake, tiny, tmp_path):
    (tmp_path / "late.py").write_text(LATE)
    env = {"MODELYARD_LLAMA_SERVER": fake.program}
    with spawned(tmp_path / "home", env=env) as (
        process,
        yard,
    ):
        yard.client.release(tiny(), name="declared", checks=UNCHECKED)
        yard.client.release(tmp_path / "late.py", flow={"models": ["declared"]})
        with ThreadPoolExecutor() as pool:
            gate = tmp_path / "gate"
            response = pool.submit(yard.post, "/v1/flows/late", gate=str(gate))
            eventually(gate.exists)
            process.terminate()
            eventually(lambda: "is stopping" in yard.http.post("/v1/flows/late", json={}).text)
            gate.unlink()

            assert response.result().count(" t") == 2
        assert process.wait() == 0


def test_only_an_admin_may_release_code(server, tmp_path):
    (tmp_path / "own.py").write_text(f"open({json.dumps(str(tmp_path / 'ran'))}, 'w')\n{OWN_MODEL}")
    submitter = Client(server.url, server.client.create_key("submits", "submitter").key)

    with pytest.raises(ModelyardError, match="only an admin key"):
        submitter.release(tmp_path / "own.py")

    assert not (tmp_path / "ran").exists()


def test_the_python_client_calls_a_flow(server):
    assert server.client.inference.flow("joining", {"models": ["other"]}) == ["model_not_found"]
