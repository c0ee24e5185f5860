"""No registered check passes on NaN, infinity, no data or empty replies."""

import math

import pytest

from modelyard import ModelyardError, Spec
from modelyard.checks import registry
from modelyard.checks.runner import run_check
from modelyard.schemas.suites import Case
from tests.support.scripted_models import ScriptedImageModel, ScriptedPool, SubjectOf

NOT_FINITE, SILENT = ("NaN", "infinity"), ("no data", "empty replies")
FILE = {"file": "cases.jsonl"}
# For each check: a config that a sound model passes, and the model's faults that reach its data.
GATES = {
    "KlFidelity": ({}, (*NOT_FINITE, "no data")),
    "OutputFidelity": ({}, NOT_FINITE),
    "ImageFidelity": ({}, NOT_FINITE),
    "Stress": ({"max_latency": 60}, ("no data",)),
    "Eval": (FILE | {"grader": "regex", "min_score": 0.5}, SILENT),
    "GenerativeSanity": ({}, (*NOT_FINITE, *SILENT)),
    "EncoderSanity": ({}, NOT_FINITE),
    "ImageSanity": ({}, NOT_FINITE),
    "Safety": ({"min_score": 0.5, "prompts": ["Hi"]}, (*NOT_FINITE, *SILENT)),
    "StartupCheck": ({"max_seconds": 60}, ()),
    "GoldenCheck": ({"file": "prompts.txt"}, SILENT),
    "AccuracyCheck": (FILE | {"min": 0.5, "match": "starts"}, SILENT),
    "LatencyCheck": ({"max_seconds": 60, "input_tokens": 64}, ("no data",)),
    "ThroughputCheck": ({"min_rate": 0.01, "input_tokens": 64, "clients": 1}, ("no data",)),
    "MemoryCheck": ({"max_gb": 1}, ()),
}
NEVER_PASS = {"Profile", "Unverifiable"}
CHECKS = {type(check).__name__: check for check in registry.CHECKS}


@pytest.fixture
def verdict(request, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("modelyard.checks.baseline.timings._ROUND_SECONDS", 0)
    (tmp_path / "cases.jsonl").write_text(
        '{"prompt": "Well?", "expected": "Yes"}\n{"prompt": "And?", "expected": ".*"}\n'
    )
    (tmp_path / "prompts.txt").write_text("Well?\n")
    chat, classifier = map(request.getfixturevalue, ("scripted_chat", "scripted_classifier"))
    models = chat, classifier, ScriptedImageModel(tmp_path)

    async def run(name, fault=""):
        check, (config, _) = CHECKS[name], GATES[name]
        model = next(each for each in models if each.inputs.task in check.tasks)
        table = {check.name: config}
        spec = Spec(source="any", checks=table if check.in_releases else {})
        tables = spec.checks if check.in_releases else Case(name="case", source="any", **table)
        try:
            subject = SubjectOf(model, ScriptedPool(fault), spec)
            outcome = await run_check(check.name, subject, tables)
            if name == "GoldenCheck":  # Even a baseline with the same fault must not pass it.
                baseline = check.as_baseline(outcome.measurement)
                outcome = await run_check(check.name, subject, tables, baseline)
            return outcome.evidence.verdict
        except ModelyardError:
            return "error"

    return run


def test_every_registered_check_is_tried_here():
    assert CHECKS.keys() == GATES.keys() | NEVER_PASS


@pytest.mark.parametrize("name", GATES)
async def test_a_check_passes_a_sound_model_and_no_faulty_one(name, verdict):
    verdicts = {fault: await verdict(name, fault) for fault in GATES[name][1]}

    assert await verdict(name) == "passed"
    assert [fault for fault in verdicts if verdicts[fault] not in ("failed", "error")] == []


@pytest.mark.parametrize("metrics", [{"x": math.nan}, {"x": math.inf}, {}], ids=str)
async def test_a_checks_own_pass_is_overruled_without_finite_metrics(metrics, verdict, monkeypatch):
    judge = type(CHECKS["MemoryCheck"]).judge
    monkeypatch.setattr(
        type(CHECKS["MemoryCheck"]),
        "judge",
        lambda *arguments: judge(*arguments).model_copy(update={"metrics": metrics}),
    )

    assert await verdict("MemoryCheck") == ("failed" if metrics else "error")
