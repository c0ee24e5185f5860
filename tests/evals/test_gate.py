"""Eval and sanity as gates, and the commands around them. The models are a mock endpoint's."""

import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from modelyard import Client, ModelyardError
from tests.support.servers import UNCHECKED
from tests.support.sums_endpoint import MODELS


def test_a_worse_release_is_stopped_with_its_evidence(release, sums, yard, name):
    live = release("right", live=True)

    worse = release("wrong", eval={"file": sums})

    evidence = worse.checks["eval"]
    assert (worse.status, worse.error.code) == ("failed", "check_failed")
    assert yard.client.model(name).live == [live.id]
    keys = "cases", "score", "baseline_score", "improved", "regressed"
    assert [evidence.metrics[key] for key in keys] == [40, 0.65, 1, 0, 14]
    assert evidence.details["slices"]["small"]["difference"] == -1
    cases = list(map(json.loads, yard.client.evals.cases(evidence).splitlines()))
    assert len(cases) == 40
    assert (cases[0]["reply"], cases[0]["baseline_reply"]) == ("It is 3.", "It is 2.")
    page = yard.http.get(f"/ui/releases/{worse.id}").text
    assert all(text in page for text in ("It is 3.", "It is 2.", "Download every case"))


def test_a_policys_file_is_stored_and_gates_every_release(release, sums, yard, name):
    yard.client.set_policy(name, checks={"eval": {"file": sums, "min_score": 0.9}})
    Path(sums).unlink()
    yard.client.gc()

    assert release("right").checks["eval"].verdict == "passed"
    assert "minimum is 90%" in release("wrong").error.message


@pytest.mark.parametrize(
    ("keys", "problem"),
    [
        ({"grader": "regex"}, "line 2, has an invalid regular"),
        ({"grader": "rubric"}, r"needs 'checks\.eval\.judge'"),
        ({"grader": "similarity", "embedder": "absent"}, "names absent"),
        ({"tolerance": 1}, "no case's grader uses it"),
        ({"slices": {"smal": {"min_score": 1}}}, "which no case has"),
        ({"file": None, "min_score": 1}, "there is no eval file"),
    ],
)
def test_a_bad_eval_is_refused_and_nothing_is_made(keys, problem, release, write_cases, yard, name):
    file = write_cases({"prompt": "Hi", "expected": expected} for expected in "a(")

    with pytest.raises(ModelyardError, match=problem):
        release("right", eval={"file": file} | keys)
    assert name not in [model.name for model in yard.client.models()]


def test_only_an_admin_may_run_a_function_or_call_a_judges_url(release, sums, yard, name):
    submitter = Client(yard.url, yard.client.create_key(name, "submitter").key)
    id = release("right").id

    for keys in ({"function": "def grade(c, r): 1"}, {"judge": yard.url, "judge_model": "m"}):
        with pytest.raises(ModelyardError) as refusal:
            submitter.evals.run(id, sums, **keys)
        assert refusal.value.code == "forbidden"


def test_a_grader_that_fails_is_an_error(release, sums):
    function = "def grade(case, reply):\n    return case['absent']"

    made = release("right", eval={"file": sums, "grader": "python", "function": function})

    assert (made.status, made.checks["eval"].verdict) == ("failed", "error")
    assert "KeyError" in made.error.message


def test_an_outage_of_the_live_release_is_an_error_and_no_pass(release, write_cases, monkeypatch):
    monkeypatch.setattr("modelyard.checks.cached_work.ATTEMPTS", 1)
    monkeypatch.setitem(MODELS, "flaky", MODELS["right"])
    release("flaky", live=True)
    monkeypatch.delitem(MODELS, "flaky")

    made = release("wrong", eval={"file": write_cases([{"prompt": "Hi", "expected": "a"}])})

    assert made.checks["eval"].verdict == "error"


def test_a_live_release_that_rejects_the_cases_is_no_baseline(release, sums):
    release("picky", live=True)

    made, strict = (release("wrong", eval={"file": sums, "strict": s}) for s in (False, True))

    assert [each.checks["eval"].verdict for each in (made, strict)] == ["measured", "error"]


def test_eval_prints_the_evidence_and_writes_reports(release, sums, yard, tmp_path):
    right, wrong = release("right").id, release("wrong").id
    files = {flag: tmp_path / flag for flag in ("markdown", "junit", "cases")}

    alone = yard.run("eval", wrong, sums, "--grader", "number", "--json")
    paired = yard.run(
        "eval", wrong, sums, "--against", right, *(f"--{k}={v}" for k, v in files.items())
    )

    assert (alone.returncode, alone.json["verdict"]) == (0, "measured")
    assert list(alone.json["metrics"]) == ["cases", "score", "score_low", "score_high"]
    assert paired.returncode == 1
    assert "0 improved, 14 regressed" in paired.stdout
    assert "| It is 3. | It is 2. |" in files["markdown"].read_text()
    assert ElementTree.parse(files["junit"]).getroot().get("failures") == "1"
    assert len(files["cases"].read_text().splitlines()) == 40


def test_check_and_a_suite_run_an_eval_with_no_server(endpoint, sums, yard, tmp_path):
    off = (f"--set=checks.{check}.enabled=false" for check in UNCHECKED)
    suite = f'[[case]]\nname = "a"\nurl = "{endpoint[0]}"\nmodel = "wrong"\n'
    (tmp_path / "suite.toml").write_text(suite + 'eval = { file = "eval.jsonl", min_score = 0.9 }')

    checked = yard.run("check", endpoint[0], "--model", "wrong", "--eval", sums, *off, "--json")
    regressed = yard.run("regress", tmp_path / "suite.toml", "--json")

    assert checked.json["checks"]["eval"]["metrics"]["score"] == 0.65
    assert (regressed.returncode, regressed.json["cases"][0]["checks"][0]["value"]) == (1, 0.65)


def test_sanity_stops_a_collapse_and_shows_both_replies(release):
    release("right", live=True, sanity={})

    made = release("looping", sanity={})

    (first, *_) = made.checks["sanity"].details["outputs"]
    assert (made.status, "replies loop" in made.error.message) == ("failed", True)
    assert "--eval FILE" in made.error.hint
    assert (first["reply"][:5], first["live_reply"][:2]) == ("a man", "On")


@pytest.mark.parametrize("live", [None, "looping"])
def test_sanity_only_warns_without_a_coherent_live_release(live, release, monkeypatch):
    monkeypatch.setitem(MODELS, "silent", lambda n, text: " ")
    if live:
        release(live, live=True)

    made = release("silent", sanity={})

    assert (made.status, made.checks["sanity"].verdict) == ("deployed", "measured")
    assert "are empty" in made.checks["sanity"].warnings[0]


def test_only_an_eval_that_really_passes_waives_sanity(release, sums, write_cases, yard, name):
    release("right", live=True)
    too_few = write_cases([{"prompt": "Hi", "expected": "agree"}], "few.jsonl")

    waived = release("looping", sanity={}, eval={"file": sums})
    by_chance = release("looping", sanity={}, eval={"file": too_few})
    one_case = write_cases([{"prompt": "What is 1 + 1?", "expected": "2"}], "one.jsonl")
    assert release("looping", sanity={}, eval={"file": one_case}).status == "failed"
    yard.client.set_policy(name, checks={"sanity": {"enabled": True}})
    required = release("looping", sanity={}, eval={"file": sums})

    verdicts = [
        [r.checks[c].verdict for c in ("eval", "sanity")] for r in (waived, by_chance, required)
    ]
    assert verdicts == [["passed", "measured"], ["passed", "failed"], ["passed", "failed"]]


def test_compare_puts_the_most_different_first(release, yard, tmp_path):
    (tmp_path / "prompts.txt").write_text("What is 20 + 1?\nWhat is 2 + 1?\n")
    ids = release("right").id, release("wrong").id

    done = yard.run("compare", *ids, "--prompts", tmp_path / "prompts.txt", "--json")

    assert [pair["replies"] for pair in done.json["pairs"]] == [
        ["It is 3.", "It is 4."],
        ["It is 21.", "It is 21."],
    ]
