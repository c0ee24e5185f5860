"""Two releases' evidence, aligned: one table of differences, overlaid charts and paired replies."""

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from modelyard.checks.base import AnyCheck
from modelyard.checks.presentation import BarChart, Chart, KeyMetric, Line, LineChart
from modelyard.checks.report import ReleaseReport
from modelyard.schemas.evidence import Verdict
from modelyard.schemas.release import Release

# A measurement with no interval must change this much to be called better or worse. Timings from
# different moments on a shared machine often differ by over a tenth.
_NOTABLE_CHANGE = 0.25
_DIFFERENCE = "The {}: {} had {}, and {} had {}."
_FAR_LIMIT = 3  # Drawing a limit this many times every value would squash the lines together.


class MetricPair(NamedTuple):
    label: str
    baseline: KeyMetric | None
    candidate: KeyMetric | None
    is_comparable: bool = True  # Whether both were measured on the same workload and hardware.

    @property
    def difference(self) -> str:
        """The candidate's change: in points for a share, and otherwise relative."""
        if not (self.baseline and self.candidate):
            return ""
        before, after = self.baseline.value, self.candidate.value
        if after == before:
            return "same"
        if "%" in self.candidate.template:
            return f"{100 * (after - before):+.1f} points"
        if before <= 0 or after <= 0:
            return f"{after - before:+.2g}"
        if after >= 10 * before:
            return f"{after / before:,.0f} times"
        change = after / before - 1
        return f"{change:+.0%}" if abs(change) >= 0.01 else f"{100 * change:+.1g}%"

    @property
    def finding(self) -> str:
        """Whether the candidate is "better" or "worse", or "" if that is not clear."""
        before, after = self.baseline, self.candidate
        if not (before and after and after.better and self.is_comparable):
            return ""
        if before.interval and after.interval:
            lows, highs = zip(before.interval, after.interval, strict=True)
            is_clear = max(lows) > min(highs)
        else:
            is_clear = abs(after.value - before.value) > _NOTABLE_CHANGE * abs(before.value)
        is_better = (after.value > before.value) == (after.better == "higher")
        return "" if not is_clear else "better" if is_better else "worse"


class CheckPair(NamedTuple):
    check: AnyCheck
    verdicts: tuple[str, str]  # Empty for a release that has no evidence.
    metrics: list[MetricPair]
    caveat: str  # Why the two measurements cannot be compared, if they cannot.


class ReplyPair(NamedTuple):
    prompt: str
    baseline: str
    candidate: str
    note: str


class _Side(NamedTuple):
    """One release's result for one check."""

    release: str
    verdict: str = ""  # It is empty if the check has not run.
    metrics: Sequence[KeyMetric] = ()
    workload: str = ""
    hardware: str = ""  # It is empty unless the check is timed.
    was_disturbed: bool = False


class SideBySide:
    """Compares a candidate with a baseline, from the evidence that each already has."""

    def __init__(self, baseline: Release, candidate: Release) -> None:
        self._releases = baseline, candidate
        self._reports = ReleaseReport(baseline), ReleaseReport(candidate)

    def resources(self) -> list[MetricPair]:
        return _align(*map(_resources, self._releases), is_comparable=True)

    def checks(self) -> Iterator[CheckPair]:
        """Yield each check that either release has run."""
        checks = {check.name: check for report in self._reports for check, _ in report.checks}
        for name, check in checks.items():
            before, after = (
                _side(release.id, report, name)
                for release, report in zip(self._releases, self._reports, strict=True)
            )
            if {before.verdict, after.verdict} - {"", Verdict.SKIPPED}:
                caveat = _caveat(before, after, check) if before.metrics and after.metrics else ""
                metrics = _align(before.metrics, after.metrics, is_comparable=not caveat)
                yield CheckPair(check, (before.verdict, after.verdict), metrics, caveat)

    def charts(self) -> Iterator[Chart]:
        """Yield each chart that both releases have, with the two on one axis."""
        ours = {(type(chart), chart.title): chart for chart in self._reports[1].charts()}
        names = [release.id for release in self._releases]
        for theirs in self._reports[0].charts():
            match theirs, ours.get((type(theirs), theirs.title)):
                case BarChart() as first, BarChart() as second:
                    yield _overlay_bars([first, second], names)
                case LineChart() as first, LineChart() as second:
                    yield _overlay_lines([first, second], names)

    def replies(self) -> list[ReplyPair]:
        """Return the replies to the built-in prompts that both answered, differing ones first."""
        baseline, candidate = (release.id for release in self._releases)
        replies = defaultdict[str | None, dict[str, str]](dict)  # By release, and then by prompt.
        notes = {}
        for release, report in zip((baseline, candidate), self._reports, strict=True):
            # Samples that have a download are only a few of an eval's cases.
            for samples in (each for each in report.samples() if not each.download):
                for prompt, reply, note, other in samples.replies:
                    replies[release][prompt] = reply
                    notes[release, prompt] = note
                    if other is not None:
                        replies[samples.columns[1]].setdefault(prompt, other)
        pairs = [
            ReplyPair(prompt, replies[baseline][prompt], reply, notes.get((candidate, prompt), ""))
            for prompt, reply in replies[candidate].items()
            if prompt in replies[baseline]
        ]
        return sorted(pairs, key=lambda pair: pair.baseline == pair.candidate)


def _side(release: str, report: ReleaseReport, name: str) -> _Side:
    for check, evidence in report.checks:
        if check.name == name and not evidence.metrics:
            return _Side(release, evidence.verdict)
        if check.name == name:
            return _Side(
                release,
                evidence.verdict,
                list(check.key_metrics(evidence)),
                check.describe_workload(evidence),
                str(evidence.hardware or "") if check.is_timed else "",
                bool(evidence.metrics.get("live_requests")),
            )
    return _Side(release)


def _caveat(a: _Side, b: _Side, check: AnyCheck) -> str:
    is_alike = _is_about_equal if check.is_timed else str.__eq__
    if not is_alike(a.workload, b.workload):
        return _DIFFERENCE.format("workloads differ", a.release, a.workload, b.release, b.workload)
    if a.hardware and b.hardware and a.hardware != b.hardware:
        return _DIFFERENCE.format("hardware differs", a.release, a.hardware, b.release, b.hardware)
    if disturbed := [side.release for side in (a, b) if side.was_disturbed]:
        return f"Live requests shared the machine while {disturbed[0]} was timed."
    return ""


def _is_about_equal(first: str, second: str) -> bool:
    """Let each number differ a little, since a timed prompt's length varies by a few tokens."""
    a, b = (map(int, re.findall(r"\d+", text.replace(",", ""))) for text in (first, second))
    has_same_words = re.sub(r"[\d,]", "", first) == re.sub(r"[\d,]", "", second)
    return has_same_words and all(
        math.isclose(*pair, rel_tol=0.03) for pair in zip(a, b, strict=False)
    )


def _resources(release: Release) -> list[KeyMetric]:
    sizes = {
        "Weights": release.artifact.bytes if release.artifact else 0,
        "Memory budget": release.memory_bytes,
    }
    metrics = [KeyMetric(name, size / 1e6, "{:,.1f} MB", "lower") for name, size in sizes.items()]
    metrics.append(KeyMetric("Context", release.context or 0, "{:,.0f} tokens", "higher"))
    return [metric for metric in metrics if metric.value]


def _align(
    baseline: Sequence[KeyMetric], candidate: Sequence[KeyMetric], *, is_comparable: bool
) -> list[MetricPair]:
    before, after = ({each.label: each for each in side} for side in (baseline, candidate))
    return [MetricPair(k, before.get(k), after.get(k), is_comparable) for k in before | after]


def _overlay_bars(charts: list[BarChart], names: list[str]) -> BarChart:
    own = [{bar.label: bar for bar in chart.bars if bar.tone != "quiet"} for chart in charts]
    bars = [
        side[label]._replace(series=name, tone="")
        for label in own[0] | own[1]
        for name, side in zip(names, own, strict=True)
        if label in side
    ]
    return BarChart(charts[0].title, bars, *_limit_and_note(charts, names))


def _overlay_lines(charts: list[LineChart], names: list[str]) -> LineChart:
    labels = list(dict.fromkeys(label for chart in charts for label in chart.labels))
    lines = []
    for name, chart in zip(names, charts, strict=True):
        for line in chart.lines:
            values = dict(zip(chart.labels, line.values, strict=True))
            label = f"{name}, {line.name}" if len(chart.lines) > 1 else name
            lines.append(Line(label, list(map(values.get, labels)), series=name))
    limit, note = _limit_and_note(charts, names)
    if limit and all(limit > _FAR_LIMIT * (v or 0) for line in lines for v in line.values):
        limit, note = None, f"{note} The limit is {limit:g}."
    return LineChart(charts[0].title, labels, lines, limit, note)


def _limit_and_note(
    charts: list[BarChart] | list[LineChart], names: list[str]
) -> tuple[float | None, str]:
    """Draw a limit only if the two share it, and keep both notes if they differ."""
    first, second = charts
    note = first.note
    if second.note != note:
        note = f"{names[0]}: {first.note} {names[1]}: {second.note}"
    if first.limit != second.limit:
        limits = ("none" if each.limit is None else f"{each.limit:g}" for each in charts)
        return None, f"{note} Their limits differ: {' and '.join(limits)}."
    return first.limit, note
