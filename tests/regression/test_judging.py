import json
from datetime import UTC, datetime
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
import pytest

from benchmarks.replay import replay_paired, replay_stored
from modelyard.checks.baseline import comparison
from modelyard.checks.fidelity import outputs
from modelyard.core import machine
from modelyard.core.settings import Settings
from modelyard.core.text import format_against_limit
from modelyard.regression import reports
from modelyard.regression.plans import read_suite
from modelyard.regression.runner import SuiteRunner
from modelyard.schemas.checks import FidelityCheck
from modelyard.schemas.regression import CaseResult, Measurement, Run
from tests.support import graphs

# Each model's samples on quiet cores, with the calibration task's time beside each.
RECORDED = json.loads(Path(__file__).with_name("timings.json").read_text())


@pytest.mark.parametrize("model", RECORDED)
def test_on_recorded_timings_false_alarms_are_rare_and_a_fifth_slower_is_caught(model):
    seconds, yardstick = zip(*RECORDED[model], strict=True)
    series = Measurement(value=0, seconds=seconds, yardstick=yardstick)

    assert replay_stored(comparison.compare, series, series, 1, nights=300)["slower"] < 15
    assert replay_stored(comparison.compare, series, series, 1.2, nights=300)["slower"] >= 270


def test_pairs_are_judged_rightly_while_the_machines_speed_triples():
    noise = np.random.default_rng(0).lognormal(0, 0.05, 160)
    series = Measurement(value=0, seconds=np.geomspace(1, 3, 160) * noise)

    assert set(replay_paired(series, 1)) == {"same"}
    assert set(replay_paired(series, 1.2)) == {"slower"}


@pytest.mark.parametrize(
    ("wall", "cpu", "yardstick", "method", "finding"),
    [
        (1.3, 1, 1, "wall time", "slower"),  # It waits, or has lost a thread.
        (1, 1.3, 1, "wall time", "same"),  # It spins more.
        (1.4, 0.7, 1.5, "cpu time", "same"),
        (1.4, 1.3, 1.5, "cpu time", "slower"),
        (2.6, 1.3, 2.2, "cpu time", "slower"),
        (2, 1, 1.5, "wall time", "contended"),
    ],
)
def test_cpu_time_judges_on_contended_cores_and_excuses_no_wall_time(
    wall, cpu, yardstick, method, finding
):
    def series(wall, cpu, yardstick):
        times = {"seconds": wall, "cpu_seconds": cpu, "yardstick": yardstick, "cpu_yardstick": 1}
        return Measurement(value=0, **{name: [each] * 30 for name, each in times.items()})

    found = comparison.compare(series(wall, cpu, yardstick), series(1, 1, 1), 0.1)

    assert (found.method, found.finding) == (method, finding)


@pytest.mark.parametrize(
    ("then", "now", "on_these_cores", "finding"),
    [
        (1, 1.5, True, "contended"),
        (1, 1, True, "slower"),
        (1.5, 1.5, True, "slower"),
        (1, 1.5, False, "slower"),
    ],
)
def test_with_no_cpu_time_only_new_contention_leaves_a_slowdown_undecided(
    then, now, on_these_cores, finding
):
    baseline, current = (
        Measurement(value=0, seconds=[wall] * 30, yardstick=[load] * 30, cpu_yardstick=[1] * 30)
        for wall, load in ((1, then), (2, now))
    )

    found = comparison.compare(current, baseline, 0.1, on_these_cores=on_these_cores)

    assert found.finding == finding


def test_a_baseline_with_no_cpu_time_is_compared_by_wall_time():
    old = Measurement(value=0, seconds=[1] * 30, yardstick=[1] * 30)
    now = old.model_copy(update={"cpu_seconds": [9] * 30, "cpu_yardstick": [0.5] * 30})

    assert comparison.compare(now, old, 0.1)[:2] == ("wall time", "same")


@pytest.mark.parametrize(
    ("model", "yardstick", "finding"),
    [
        (1.05, 1, "same"),
        (1.3, 1, "slower"),
        (1.3, 1.3, "same"),
        (1, 0.7, "slower"),
        (2.2, 2.2, "machine"),
        (2, 1.3, "slower"),
        (0.6, 1, "faster"),
        (0.6, 0.6, "same"),
    ],
)
def test_the_yardstick_tells_a_slow_machine_from_a_slow_model(model, yardstick, finding):
    def series(model, yardstick):
        return Measurement(
            value=0,
            seconds=[model * (1 + n % 3 / 100) for n in range(30)],
            yardstick=[yardstick] * 30,
        )

    assert comparison.compare(series(model, yardstick), series(1, 1), 0.1).finding == finding


def test_a_model_that_runs_elsewhere_owes_nothing_to_the_yardstick():
    now, then = (Measurement(value=0, seconds=[1] * 30, yardstick=[y] * 30) for y in (0.7, 1))

    assert comparison.compare(now, then, 0.1, on_these_cores=False).finding == "same"


@pytest.mark.parametrize(("pcc", "shown"), [(0.998999, "0.998999"), (0.99899996, "0.99899996")])
def test_a_near_miss_shows_its_margin(pcc, shown):
    evidence = outputs.conclude(
        outputs.OutputComparison(texts=1, pcc=pcc, largest=1), FidelityCheck()
    )

    assert evidence.summary == f"PCC {shown} with the original is under the limit of 0.999."


def test_a_full_disk_is_named_as_that_and_no_case_runs(tmp_path, monkeypatch):
    monkeypatch.setattr(machine, "free_disk", lambda folder: (0, 4096))
    (file := tmp_path / "suite.toml").write_text(graphs.CASE)

    run = SuiteRunner(Settings(), file, read_suite(file), None, {}, print).run()

    assert (run.outcome, [case.name for case in run.cases]) == ("machine", ["doctor"])
    assert run.headline.startswith(
        "doctor: the machine is at fault. There is too little disk: 4 kB free"
    )


def test_a_models_words_stay_text_in_the_reports():
    said = "a | b\n<img src=x> [x](y) @team \x1b[31m\x00]]>"
    case = CaseResult(name="c", outcome="hung", cause=said, stacks=said, warnings={said: 2})
    run = Run(
        suite="s",
        outcome="hung",
        headline=said,
        hardware="",
        started_at=datetime.now(UTC),
        seconds=1,
        cases=[case],
    )

    assert ElementTree.fromstring(reports.junit(run)).find("*/*/error").get(
        "message"
    ) == said.replace("\x1b", "\ufffd").replace("\0", "\ufffd")
    assert r"| c |  | hung | a \| b \<img src=x\> \[x\](y) @" + "\u2060team" in reports.markdown(
        run
    )


@pytest.mark.parametrize(("value", "text"), [(99.7, "100"), (1234.5, "1,234"), (10.04, "10.04")])
def test_a_figure_beside_its_limit_has_no_exponent_and_shows_its_side(value, text):
    assert format_against_limit(value, 10, digits=2) == text
