"""Timing the baseline's replica beside the subject's, and when that is not done."""

import asyncio
from datetime import UTC, datetime
from functools import partial

import numpy as np
import pytest
from scipy import stats

from modelyard.checks.baseline import paired, timings
from modelyard.checks.runner import run_check
from modelyard.core import machine
from modelyard.core.progress import ignore_progress
from modelyard.core.settings import Settings
from modelyard.engines.llamacpp import LlamaCpp
from modelyard.regression import baselines, kept_baselines
from modelyard.regression.subject import StandaloneSubject
from modelyard.schemas.spec import Spec
from modelyard.schemas.suites import Case, Latency
from modelyard.storage.artifacts import ArtifactStore
from tests.support.fake_engine import FakeEngine
from tests.support.servers import processes_naming

CASE = Case(name="a", source="a/b", latency=Latency(input_tokens=20, output_tokens=2, tolerance=1))
SLOW_SLOTS = 3


class Nights:
    """One tiny model on the fake engine, which is slow for a launch with `SLOW_SLOTS`."""

    def __init__(self, folder, checkpoint):
        self.usual, self.slow = FakeEngine(folder / "usual"), FakeEngine(folder / "slow")
        self.slow.behave(token_delay=0.04)
        (program := folder / "llama-server").write_text(
            f'#!/bin/sh\ncase "$*" in *"--parallel {SLOW_SLOTS}"*) exec {self.slow.program} "$@"\n'
            f'esac\nexec {self.usual.program} "$@"\n'
        )
        program.chmod(0o755)
        settings = Settings(home=folder, llama_server=str(program), drain_seconds=0)
        spec, store = Spec(source=str(checkpoint), slots=2), ArtifactStore(folder / "store")
        self.open = partial(
            StandaloneSubject.open, spec, settings, store, folder / "work", ignore_progress
        )

    async def package(self):
        async with self.open() as subject:
            self.inputs, self.launch = subject.inputs, subject.launch

    def subject(self, **launch):
        return self.open(built=(self.inputs, self.launch.model_copy(update=launch)))

    async def check(self, kept, baseline, **launch):
        async with self.subject(**launch) as subject:
            subject.open_baseline = partial(kept_baselines.open_beside, subject, kept)
            return await run_check("latency", subject, CASE, baseline)

    async def reason(self, kept, **launch):
        async with self.subject(**launch) as now, kept_baselines.open_beside(now, kept) as skip:
            return skip.reason


@pytest.fixture(scope="module")
def nights(tmp_path_factory, tiny):
    made = Nights(tmp_path_factory.mktemp("nights"), tiny())
    asyncio.run(made.package())
    return made


@pytest.fixture
async def kept(nights, tmp_path, monkeypatch):
    monkeypatch.setattr(timings, "_ROUND_SECONDS", 0)
    nights.usual.behave()
    async with nights.subject() as subject:
        kept_baselines.keep(subject, tmp_path / "kept")
    return tmp_path / "kept"


def stored(seconds):
    work = timings.LatencyCheck().workload(CASE.latency)
    return timings.Measurement(work=work, value=seconds, seconds=[seconds] * 30, yardstick=[1] * 30)


async def test_a_slower_launch_fails_in_pairs_whatever_time_was_stored(nights, kept):
    evidence = (await nights.check(kept, stored(1e6), slots=SLOW_SLOTS)).evidence

    assert (evidence.verdict, evidence.details["method"]) == ("failed", "paired")
    assert evidence.metrics["baseline"] < evidence.metrics["value"]
    assert processes_naming(kept) == []


async def test_a_machine_that_slows_both_replicas_is_a_warning(nights, kept):
    nights.usual.behave(token_delay=0.01)

    evidence = (await nights.check(kept, stored(1e-5), slots=4)).evidence

    assert (evidence.verdict, evidence.details["method"]) == ("passed", "paired")
    assert "The baseline's own latency" in evidence.warnings[0]


async def test_an_unchanged_model_is_not_paired_with_itself_and_can_fail(nights, kept):
    evidence = (await nights.check(kept, stored(1e-5))).evidence

    assert (evidence.verdict, evidence.details["method"]) == ("failed", "wall time")
    assert "not paired: the artifact, launch and software are unchanged" in evidence.summary


@pytest.mark.parametrize(
    ("change", "named"),
    [
        (lambda patch: patch.setattr(LlamaCpp, "version", lambda self: "2"), "engine's version"),
        (lambda patch: patch.setattr(baselines, "_code_digest", lambda: "2"), "modelyard's code"),
        (lambda patch: patch.setattr(machine, "cores", lambda: 999), "engine's command"),
        (lambda patch: patch.setenv("OMP_WAIT_POLICY", "other"), "OMP_WAIT_POLICY"),
    ],
)
async def test_a_change_that_would_slow_both_replicas_rules_pairing_out(
    change, named, nights, kept, monkeypatch
):
    change(monkeypatch)

    assert await nights.reason(kept, slots=4) == f"pairing would hide the change in {named}"


async def test_a_second_replica_that_does_not_fit_is_not_started(nights, kept, monkeypatch):
    monkeypatch.setattr(machine, "free_memory", lambda: nights.launch.memory_bytes - 1)

    assert await nights.reason(kept, slots=4) == "a second replica does not fit in memory"


async def test_a_damaged_or_absent_artifact_is_named(nights, kept):
    (weights,) = kept.rglob("*.gguf")
    size = weights.stat().st_size
    weights.unlink()  # It is a hard link to the subject's.
    weights.write_bytes(bytes(size))

    assert "is missing or damaged" in await nights.reason(kept, slots=4)
    assert "does not have the baseline's artifact" in await nights.reason(kept / "x", slots=4)


@pytest.mark.parametrize(("is_accepted", "left"), [(True, 2), (False, 1)])
def test_only_an_accepted_baseline_replaces_the_kept_one(is_accepted, left, tmp_path):
    folders = {
        day: kept_baselines.folder_for(tmp_path, "s", "c", datetime(2026, 1, day, tzinfo=UTC))
        for day in (1, 2)
    }
    for folder in folders.values():
        folder.mkdir(parents=True)

    kept_baselines.prune(folders[2], is_accepted=is_accepted)

    assert list(folders[2].parent.iterdir()) == [folders[left]]


def finding(ratios, tolerance):
    for count in range(paired.MIN_PAIRS_PER_ROUND, len(ratios) + 1, paired.MIN_PAIRS_PER_ROUND):
        if (found := paired.compare(ratios[:count], [1] * count, tolerance)).is_settled:
            break
    return found.finding


def test_stopping_early_keeps_the_false_alarm_rate_under_heavy_tails_and_no_tolerance():
    pairs = paired.ROUNDS * paired.MIN_PAIRS_PER_ROUND
    noise = np.exp(np.random.default_rng(0).standard_t(2, (2000, pairs)) / 10)

    alarms = sum(finding(night, 0) == "slower" for night in noise)

    assert 0 < alarms < 2000 * paired.FALSE_ALARM_RATE


@pytest.mark.parametrize("pairs", [8, 16, 32])
def test_one_look_agrees_with_scipys_signed_rank_test(pairs):
    for logs in np.random.default_rng(0).normal(0.05, 0.1, (50, pairs)):
        p = stats.wilcoxon(logs, alternative="greater", method="exact").pvalue
        is_slower = paired.compare(np.exp(logs), [1] * pairs, 0).finding == "slower"
        assert is_slower == (p <= paired.FALSE_ALARM_RATE / paired.ROUNDS)


@pytest.mark.parametrize(("ratio", "found"), [(1.08, "same"), (1.12, "slower"), (0.7, "faster")])
def test_a_certain_change_is_judged_by_the_tolerance(ratio, found):
    assert finding(ratio + np.linspace(-0.01, 0.01, 32), 0.1) == found
