"""Schemathesis on every route that the server describes."""

import json
from contextlib import suppress

import pytest
import schemathesis
from huggingface_hub import constants
from hypothesis import HealthCheck, Phase, given, settings
from hypothesis.errors import Unsatisfiable
from schemathesis import GenerationMode

from tests.support import encoders
from tests.support.batches import chats, ended, submit
from tests.support.fake_engine import FakeEngine
from tests.support.servers import HELLO, UNCHECKED, running

INSTALLS = "/api/tools/llama-quantize"  # it takes no input, and downloads
STOPS = ("teardown", "deactivate", "cancel")


@pytest.fixture(scope="module")
def fuzzed(tiny, tmp_path_factory):
    """Yield a server, a key whose name the fuzzer cannot guess and revoke, and ids that exist."""
    folder = tmp_path_factory.mktemp("fuzzed")
    engine = FakeEngine(folder / "fake")
    with (
        pytest.MonkeyPatch.context() as patch,
        running(folder / "home", llama_server=engine.program, access_log=False) as yard,
    ):
        yard.openai.moderations.create(input="This fetches the judge.")
        patch.setattr(constants, "HF_HUB_OFFLINE", True)
        first, second, spare = yard.client.variants(tiny(), "chat", 3)
        yard.client.promote(first)
        yard.client.release(encoders.write(folder / "labels"), name="labels", checks=UNCHECKED)
        batch = ended(yard.openai, submit(yard.openai, chats("chat", 2)))
        known = {
            "model": ["chat", "labels"],
            "name": ["chat", "labels"],
            "ref": [second, spare],
            "id": [batch.id, batch.output_file_id, yard.client.arena.battle("chat", HELLO).id],
            "input_file_id": [batch.input_file_id],
            "reply": [yard.ask("chat").id],
        }
        yield yard, yard.client.create_key(f"fuzzer-{id(yard)}", "admin").key, known


@pytest.mark.parametrize("examples", [4, pytest.param(100, marks=pytest.mark.soak)])
@pytest.mark.parametrize("mode", GenerationMode)
def test_no_request_gets_a_500(mode, examples, fuzzed):
    yard, key, known = fuzzed
    schema = schemathesis.openapi.from_dict(yard.http.get("/openapi.json").json())
    operations = [each.ok() for each in schema.get_all_operations()]
    broken, statuses = {}, []

    def send(case):
        if "://" in json.dumps(case.body, default=repr):  # the server would call it
            return
        if len(statuses) % 2:
            for part in (case.path_parameters, case.body):
                for name in known.keys() & part.keys() if isinstance(part, dict) else ():
                    choices = known[name][-1:] if case.path.endswith(STOPS) else known[name]
                    part[name] = choices[len(statuses) // 2 % len(choices)]
        response = case.call(base_url=yard.url, headers={"Authorization": f"Bearer {key}"})
        statuses.append(response.status_code)
        if response.status_code == 500:
            broken[case.operation.label] = (case.path_parameters, case.query, case.body)

    effort = settings(
        max_examples=examples,
        derandomize=True,
        phases=[Phase.generate],
        suppress_health_check=list(HealthCheck),
    )
    for operation in (each for each in operations if each.path != INSTALLS):
        with suppress(Unsatisfiable):  # the route has no input that could be invalid
            effort(given(operation.as_strategy(mode))(send))()

    assert broken == {}
    assert min(statuses.count(200), statuses.count(400)) > 10
