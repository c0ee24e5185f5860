"""Validation of workers' replies, on a real model. `-s` prints the measurements."""

import random

import pytest

from modelyard.batches.worker import loop
from modelyard.checks.fidelity.tokenization import TEXTS
from modelyard.checks.prompts import OPENINGS
from modelyard.serving.prompter import Prompter
from tests.support import cheats
from tests.support.batches import attempts, ended, submit, working
from tests.support.fixtures import ROOT
from tests.support.packaged import Packaged
from tests.support.servers import UNCHECKED, eventually, running

pytestmark = pytest.mark.slow

MODEL, UNIT = "HuggingFaceTB/SmolLM2-135M-Instruct", 6
SETTINGS = [
    {},
    {"temperature": 0},
    {"temperature": 0.2, "stop": ["\n"]},
    {"temperature": 0.7, "top_p": 0.9},
    {"temperature": 1.5, "top_k": 40},
    {"min_p": 0.05, "repetition_penalty": 1.2},
    {"temperature": 0.8, "presence_penalty": 1, "frequency_penalty": 0.5},
]


@pytest.fixture(scope="module")
def yard(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(loop, "POLL_SECONDS", 0.2)
        with running(
            tmp_path_factory.mktemp("home"), access_log=False, unit_requests=UNIT, check_share=1
        ) as yard:
            yard.client.release(MODEL, name="m", engine="openvino", context=1024, checks=UNCHECKED)
            yield yard


def bodies(count, settings, tokens):
    chance = random.Random(0)
    prompts = (
        [{"role": "user", "content": chance.choice([*OPENINGS, *TEXTS])}] for _ in range(count)
    )
    return [
        {"model": "m", "messages": each, "max_tokens": tokens} | chance.choice(settings)
        for each in prompts
    ]


def describe(who, tried):
    figures = [attempt.figures for attempt in tried if attempt.figures]
    tokens = sum(each["tokens"] for each in figures)
    worst = {
        key: round(max(each[key] for each in figures), 1)
        for key in ("too_unlikely", "too_likely")
        if figures
    }
    if figures:
        worst["a token"] = round(sum(each["disagreement"] for each in figures) / tokens, 4)
        worst["of the limit"] = round(
            max(each["disagreement"] / each["limit"] for each in figures), 2
        )
    print(f"\n{who}: {len(tried)} units, {tokens:,.0f} tokens, {worst} {tried[0].cause}")


@pytest.mark.parametrize(
    "how",
    [
        "4-bit",
        pytest.param("another model", marks=pytest.mark.large),
        "made up",
        "recited",
        "greedy",
        "cut off",
        "early end",
    ],
)
def test_a_cheat_is_caught_on_its_first_unit(how, yard, name, tmp_path):
    (weights,) = (yard.home / "artifacts" / "sha256").glob("*/*.gguf")
    if how in ("4-bit", "another model"):
        source, quant = (MODEL, "q4_0") if how == "4-bit" else (MODEL.replace("135", "360"), "q8_0")
        other = Packaged(source, tmp_path, quant=quant)
        cheat = cheats.on_other_weights(other.manifest, other.folder)
    else:
        prose = Prompter.of_artifact(weights.parent).tokenize((ROOT / "LICENSE").read_text())
        cheat = {
            "made up": cheats.with_fabricated_tokens(range(300, 3000)),
            "recited": cheats.reciting([prose[n : n + 64] for n in range(100, 1500, 100)]),
            "greedy": cheats.with_settings(temperature=0),
            "cut off": cheats.truncating(),
            "early end": cheats.truncating(end=2),
        }[how]
    if how == "recited":
        cheat = cheats.rescored(cheat, weights)
    id = submit(yard.openai, bodies(UNIT, [{}], 64), workers="only")

    with working(yard.url, yard.client.create_key(name, "worker").key, tmp_path, cheat):
        tried = eventually(
            lambda: [a for a in attempts(yard, id) if a.validity not in (None, "pending")], 300
        )
    yard.http.post(f"/v1/batches/{id}/cancel")

    describe(how, tried)
    assert tried[0].validity == "invalid"


@pytest.mark.parametrize("units", [2, pytest.param(200, marks=pytest.mark.soak)])
@pytest.mark.parametrize("engine", ["llamacpp", "openvino"])
def test_an_honest_worker_passes_every_unit(engine, units, yard, name, tmp_path):
    id = submit(yard.openai, bodies(units * UNIT, SETTINGS, 32), workers="only")

    with working(yard.url, yard.client.create_key(name, "worker").key, tmp_path, engine=engine):
        ended(yard.openai, id, 7000)

    describe(engine, tried := attempts(yard, id))
    assert len(tried) >= units
    assert [
        a for a in tried if (a.validity, a.checked, a.cost.engine) != ("valid", True, engine)
    ] == []
