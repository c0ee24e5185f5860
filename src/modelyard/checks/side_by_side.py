"""Two releases' evidence, aligned: one table of differences, overlaid charts and paired replies."""

from collections.abc import Iterator
from typing import NamedTuple

from modelyard.checks.base import AnyCheck
from modelyard.checks.presentation import BarChart, Chart, KeyMetric, Line, LineChart
from modelyard.checks.report import ReleaseReport
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.release import Release

# A measurement with no interval must change this much to be called better or worse. Timings from
# different moments on a shared machine often differ by over a tenth.
_NOTABLE_CHANGE = 0.25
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


class SideBySide:
    """Compares a candidate with a baseline, from the evidence that each already has."""

    def __init__(self, baseline: Release, candidate: Release) -> None:
        self._releases = baseline, candidate
        self._reports = ReleaseReport(baseline), ReleaseReport(candidate)
        self._sides = [
            {check.name: (check, evidence) for check, evidence in report.checks}
            for report in self._reports
        ]

    def resources(self) -> list[MetricPair]:
        return _align(*map(_resources, self._releases), is_comparable=True)

    def checks(self) -> Iterator[CheckPair]:
        for name, (check, _) in (self._sides[1] | self._sides[0]).items():
            found = [side.get(name) for side in self._sides]
            before, after = (each if each and each[1].metrics else None for each in found)
            if not (
                before or after or any(each and each[1].verdict != "skipped" for each in found)
            ):
                continue
            caveat = self._caveat(before, after) if before and after else ""
            metrics = (
                list(each[0].key_metrics(each[1])) if each else [] for each in (before, after)
            )
            first, second = (each[1].verdict if each else "" for each in found)
            yield CheckPair(
                check, (first, second), _align(*metrics, is_comparable=not caveat), caveat
            )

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
        before, after = (
            {
                each.prompt: each
                for samples in report.samples()
                if not samples.download  # Those are only a few of the cases.
                for each in samples.replies
            }
            for report in self._reports
        )
        pairs = [
            ReplyPair(prompt, before[prompt].reply, each.reply, each.note)
            for prompt, each in after.items()
            if prompt in before
        ]
        return sorted(pairs, key=lambda pair: pair.baseline == pair.candidate)

    def _caveat(self, *sides: tuple[AnyCheck, Evidence]) -> str:
        names = [release.id for release in self._releases]
        workloads = [check.describe_workload(evidence) for check, evidence in sides]
        hardware = [str(evidence.hardware or "") for check, evidence in sides if check.is_timed]
        for subject, values in (("workloads differ", workloads), ("hardware differs", hardware)):
            if len(set(filter(None, values))) > 1:
                return f"The {subject}: {names[0]} had {values[0]}, and {names[1]} had {values[1]}."
        shared = (
            n for n, (_, e) in zip(names, sides, strict=True) if e.metrics.get("live_requests")
        )
        return next((f"Live requests shared the machine while {n} was timed." for n in shared), "")


def _resources(release: Release) -> list[KeyMetric]:
    sizes = {
        "Weights": release.artifact.bytes if release.artifact else 0,
        "Memory budget": release.memory_bytes,
    }
    metrics = [KeyMetric(name, size / 1e6, "{:,.1f} MB", "lower") for name, size in sizes.items()]
    metrics.append(KeyMetric("Context", release.context or 0, "{:,.0f} tokens", "higher"))
    return [metric for metric in metrics if metric.value]


def _align(
    baseline: list[KeyMetric], candidate: list[KeyMetric], *, is_comparable: bool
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
