"""The comparison of two releases, and the verdict that a release's page leads with."""

import json
import re
from pathlib import Path

import pytest
from playwright.sync_api import expect

from modelyard.checks.presentation import KeyMetric
from modelyard.checks.side_by_side import MetricPair, SideBySide
from modelyard.core.machine import Hardware
from modelyard.server.web import charts
from tests.support.browser import PHONE, answer_dialogs, press
from tests.support.mock_server import mock_server
from tests.support.servers import UNCHECKED
from tests.support.sums_endpoint import SUMS, answer


@pytest.fixture(scope="module")
def sums(tmp_path_factory):
    file = tmp_path_factory.mktemp("sums") / "sums.jsonl"
    file.write_text("".join(json.dumps(case) + "\n" for case in SUMS))
    return str(file)


@pytest.fixture
def external(site, name):
    with mock_server(answer) as (url, _):

        def release(model, **checks):
            keys = {"name": name, "outside": {"model": model}, "checks": UNCHECKED | checks}
            return site.client.release(f"{url}/v1", **keys).id

        yield release


def test_a_worse_release_is_shown_as_worse_with_its_regressions_first(
    external, site, sums, open_page
):
    live = site.client.promote(external("right", eval={"file": sums})).id
    worse = external("wrong", eval={"file": sums, "max_drop": 0.9})
    page = open_page(f"releases/{worse}", **PHONE)
    verdict = page.get_by_role("region", name="Verdict")
    expect(verdict).to_contain_text(f"{worse} scores lower than {live}")
    expect(verdict).to_be_in_viewport(ratio=0.5)

    press(page, "Compare with live", "link")

    expect(page.locator("#measurements tr", has_text="Eval score")).to_have_text(
        re.compile(r"100.0%.*65.0%.*-35.0 points\s*worse", re.DOTALL)
    )
    expect(page.locator("#slices th[scope=row]")).to_have_text(["All cases", "small", "large"])
    expect(page.locator("#slices tr", has_text="All cases")).to_contain_text("-48.3 to -18.3")
    expect(page.locator(".case:nth-child(-n+14) .answer.bad")).to_have_count(14)
    expect(page.locator(".case").first.locator(".answer p")).to_have_text(["It is 2.", "It is 3."])
    assert page.evaluate("document.documentElement.scrollWidth") == 375
    page.get_by_label("Tag").select_option("large")
    press(page, "Filter")
    expect(page.locator(".answer.bad")).to_have_count(0)
    press(page, "More cases", "link")
    expect(page.locator(".case")).to_have_count(1)
    page.get_by_text("What these mean").first.tap()
    expect(page.get_by_text("A 95% confidence interval.")).to_be_visible()

    questions = answer_dialogs(page, accept=True)
    press(page, "Promote")
    expect(page.locator("h1 .badge")).to_have_text("live")
    assert ["scores lower" in question for question in questions] == [True]


@pytest.mark.parametrize("source", ["their own evals", "the older one's eval", "a later eval"])
def test_releases_that_no_gate_compared_this_way_are_paired_too(source, external, site, sums):
    keys = {} if source == "a later eval" else {"eval": {"file": sums, "max_drop": 0.9}}
    worse = external("wrong", **({} if source == "the older one's eval" else keys))
    if source == "the older one's eval":  # It is compared with the live one, and then replaces it.
        site.client.promote(worse)
    better = external("right", **keys)
    if source == "a later eval":
        site.client.evals.run(worse, sums, against=better)
    if source == "the older one's eval":
        site.client.promote(better)

    page = site.http.get("/ui/compare", params={"release": [better, worse]}).text

    is_reversed = source == "the older one's eval"
    assert (f"{worse} scores lower" if is_reversed else f"{better} scores higher") in page
    assert ("0 improved, 14 regressed" if is_reversed else "14 improved, 0 regressed") in page


def test_an_edited_eval_file_is_not_paired_and_the_built_in_replies_are_shown(
    external, site, sums, tmp_path
):
    (edited := tmp_path / "sums.jsonl").write_text(Path(sums).read_text().replace("+", "-"))
    live = external("right", eval={"file": sums})
    other = external("looping", eval={"file": str(edited)})
    site.client.promote(live)
    probed = external("looping", sanity={})

    edited_page, probed_page = (
        site.http.get("/ui/compare", params={"release": [live, each]}).text
        for each in (other, probed)
    )

    assert "No eval compares" in edited_page
    assert f"The workloads differ: {live} had 40 cases of sums.jsonl (digest" in edited_page
    assert f"{probed} looks broken beside {live}" in probed_page
    assert all(text in probed_page for text in ("a man who is a man who is", "I agree."))


@pytest.fixture
def timed(release):
    """Return copies of one release with other latencies."""
    made = release(checks={"stress": {}})

    def timed(id, seconds, **changes):
        evidence = made.checks["stress"]
        metrics = evidence.metrics | {k: seconds for k in evidence.metrics if re.match(r"p\d", k)}
        metrics["input_tokens"] = 1000
        update = {"metrics": metrics | changes.pop("metrics", {})} | changes
        checks = {"stress": evidence.model_copy(update=update)}
        return made.model_copy(update={"id": id, "checks": checks})

    return timed


def test_two_latencies_are_drawn_on_one_axis(timed):
    sides = SideBySide(timed("slow", 23), timed("fast", 6, metrics={"input_tokens": 998}))

    (chart,) = (charts.layout(each) for each in sides.charts())

    assert {line.name: chart.axis.y(line.values[0]) for line in chart.lines} == {
        "slow": "23.33%",
        "fast": "80.00%",
    }
    assert [(m.difference, m.finding) for m in next(sides.checks()).metrics] == [
        ("-74%", "better")
    ] * 2


def test_timings_of_different_work_are_not_called_better(timed):
    other_machine = Hardware(**dict(timed("", 1).checks["stress"].hardware) | {"cores": 96})
    for changes, caveat in (
        ({"metrics": {"input_tokens": 7}}, "The workloads differ"),
        ({"metrics": {"live_requests": 3}}, "Live requests shared the machine while fast"),
        ({"hardware": other_machine}, "The hardware differs"),
    ):
        (pair,) = SideBySide(timed("slow", 23), timed("fast", 6, **changes)).checks()

        assert caveat in pair.caveat
        assert {metric.finding for metric in pair.metrics} == {""}


@pytest.mark.parametrize(
    ("before", "after", "finding"),
    [
        ((0.8, (0.7, 0.9)), (0.6, (0.5, 0.75)), ""),
        ((0.8, (0.7, 0.9)), (0.6, (0.5, 0.65)), "worse"),
        ((100, None), (115, None), ""),
        ((100, None), (130, None), "better"),
    ],
)
def test_a_difference_within_the_noise_is_neither_better_nor_worse(before, after, finding):
    sides = (KeyMetric("x", value, better="higher", interval=i) for value, i in (before, after))

    assert MetricPair("x", *sides).finding == finding
