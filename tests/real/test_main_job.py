"""The README's first command, on real weights from the hub and with the default checks."""

import json
import re

import pytest
from huggingface_hub import hf_hub_download

from benchmarks.damage import noise_adapter
from tests.support.servers import modelyard
from tests.support.up import NO_KEY, run_snippets, up

SOURCE, MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct", "SmolLM2-135M-Instruct"
UNPROFILED = ("--set", "checks.profile.enabled=false")


@pytest.fixture(scope="module")
def home(every_core, tmp_path_factory):
    try:
        hf_hub_download(SOURCE, "config.json")
    except OSError as error:
        pytest.skip(f"The hub cannot be reached: {error}")
    return tmp_path_factory.mktemp("real home")


@pytest.fixture(scope="module")
def first_run(home):
    with up(home, SOURCE, *UNPROFILED) as printed:
        answers = run_snippets(printed)
        assert run(home, "release", SOURCE, *UNPROFILED).returncode == 0  # waits for its end
        return printed, answers


def run(home, *arguments):
    return modelyard(*arguments, home=home, env=NO_KEY)


def test_the_model_is_deployed_and_matches_its_source_checkpoint(home, first_run):
    release = run(home, "show", MODEL, "--json").json

    assert (release["status"], release["live"], len(release["commit"])) == ("deployed", True, 40)
    assert release["checks"]["fidelity"]["metrics"]["kl"] < 0.01
    assert release["checks"]["stress"]["metrics"]["input_tokens"] > 990
    times = [candidate["seconds"] for candidate in release["race"]["entrants"]]
    assert (len(times) >= 3, times[0]) == (True, min(filter(None, times)))
    assert release["checks"]["safety"]["metrics"]["score"] > 0.7
    assert release["checks"]["safety"]["details"]["judge"] == "modelyard-judge-1"
    assert "chosen" in first_run[0]
    assert "in transformers tokenizes 'a  12'" in release["checks"]["fidelity"]["notes"][0]
    assert release["checks"]["fidelity"]["warnings"] == []


def test_an_adapter_of_noise_is_stopped_and_the_live_release_stays(home, first_run, tmp_path):
    noise_adapter(tmp_path, deviation=0.15)
    quickly = [f"--set=checks.{check}.enabled=false" for check in ("fidelity", "stress")]

    done = run(home, "release", tmp_path, "--name", MODEL, "--engine", "openvino", *quickly)

    assert done.returncode == 1
    assert re.search(r"sanity .* failed", done.stdout)
    assert f"Compared with {MODEL}:v1" in done.stderr
    assert run(home, "show", MODEL, "--json").json["version"] == 1


def test_the_printed_snippets_work_as_pasted(first_run):
    chat, curl, python = first_run[1]

    assert chat.strip()
    assert json.loads(curl)["choices"][0]["message"]["content"]
    assert python.strip()


def test_a_second_run_reuses_the_release_and_new_settings_reuse_its_work(home, first_run):
    greedy = ["--set", "generation.temperature=0"]
    greedy += [f"--set=checks.{check}.enabled=false" for check in ("stress", "safety", "profile")]

    with up(home, SOURCE, *UNPROFILED) as printed:
        second = run(home, "release", SOURCE, "--name", "greedy", *greedy, "--json").json
        answer = run(home, "chat", "greedy", "What is the capital of France?").stdout

    assert f"{MODEL}:v1 is deployed" in printed
    assert "running" not in printed
    assert [stage["status"] for stage in second["stages"][:5]] == ["skipped"] * 5
    assert "Paris" in answer
