import json

import pytest

from modelyard import ModelyardError
from modelyard.checks.engine_benchmark import best_time, workload_of
from modelyard.checks.runner import run_check
from modelyard.checks.stress import summarize
from modelyard.checks.workloads import Timing, typical_request
from modelyard.schemas.checks import Checks
from tests.support.packaged import Packaged
from tests.support.scripted_models import ScriptedModel, ScriptedPool
from tests.support.subjects import ScriptedSubject


async def run_stress(request, **limits):
    subject = ScriptedSubject(request)
    return (await run_check("stress", subject, Checks(stress=limits))).evidence


async def judged(latencies, **limits):
    left = iter(latencies)

    async def timed_request():
        if isinstance(latency := next(left), Exception):
            raise latency
        return Timing(latency)

    return await run_stress(timed_request, **limits)


@pytest.mark.parametrize(
    ("latencies", "limit", "verdict", "attempts"),
    [
        ([9] * 5, None, "measured", 1),
        ([1, 1, 1, 1, 2], 2, "passed", 1),
        ([1, 1, 1, 1, 9] + [1] * 10, 2, "passed", 3),
        ([9] * 5 + [1] * 5 + [9] * 5, 2, "failed", 3),  # one lucky attempt passes nothing
        ([9] * 10 + [1] * 5, 2, "failed", 3),
    ],
)
async def test_one_clean_attempt_passes_and_otherwise_three_are_pooled(
    latencies, limit, verdict, attempts
):
    evidence = await judged(latencies, max_latency=limit)

    assert (evidence.verdict, evidence.metrics["attempts"]) == (verdict, attempts)
    assert evidence.details["latencies"] == latencies


async def test_the_percentile_that_is_judged_can_be_chosen():
    latencies = [1, 1, 1, 1, 9] * 3

    assert (await judged(latencies, max_latency=2)).verdict == "passed"
    assert (await judged(latencies, max_latency=2, percentile=90)).verdict == "failed"


async def test_a_failed_request_fails_it_even_with_no_limit():
    evidence = await judged([1, ModelyardError("engine_failed", "It died.")])

    assert (evidence.verdict, evidence.summary) == ("failed", "A request failed. It died.")


def test_percentiles_interpolate():
    summary = summarize([5, 1, 4, 2, 13])

    assert list(summary) == ["p5", *(f"p{p}" for p in range(10, 100, 10)), "p95", "p99", "mean"]
    assert [summary[key] for key in ("p5", "p70", "p99", "mean")] == pytest.approx(
        [1.2, 4.8, 12.68, 5]
    )


def test_percentiles_match_published_runs(outside_data):
    runs = json.loads((outside_data / "stress" / "percentiles.json").read_text())

    assert runs
    for run in runs:
        expected = {f"p{p}": value for p, value in run["percentiles"].items()} | {
            "mean": run["mean"]
        }
        assert summarize(run["latencies"]) == pytest.approx(expected)


async def test_requests_fill_the_context_and_share_no_more_than_the_template(tiny, fake, tmp_path):
    packaged = Packaged(tiny(), tmp_path, generation={"stop": ["t"], "max_tokens": 3})

    async with packaged.served(llama_server=fake.program) as endpoint:
        evidence = await run_stress(typical_request(endpoint))

    requests = fake.events("requests")
    assert evidence.verdict == "measured", evidence
    assert [request["n_predict"] for request in requests] == [64] * 5
    assert all(175 < len(request["prompt"]) <= 256 - 64 for request in requests)
    assert len({tuple(request["prompt"][:12]) for request in requests}) == 5


async def test_timed_requests_ask_for_no_copy_and_forbid_speculation(tiny, tmp_path):
    class Recording(ScriptedPool):
        def words(self, prompt, options):
            seen.append(("Repeat" in endpoint.prompter.decode(prompt), options.speculative))
            return super().words(prompt, options)

    packaged, seen = Packaged(tiny(), tmp_path), []
    model = ScriptedModel(packaged.folder, packaged.inputs, packaged.launch())
    endpoint = model.endpoint(Recording())

    await typical_request(endpoint)()
    await best_time(endpoint, workload_of(endpoint.generation, 256), None)

    assert seen == [(False, False)] * 4
