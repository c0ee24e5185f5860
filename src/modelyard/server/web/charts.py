"""Chart layout. Positions are percentages, so that a chart fits any width."""

import math
from collections.abc import Iterable, Sequence
from datetime import datetime, timedelta
from typing import NamedTuple

from modelyard.checks.presentation import Bar, BarChart, Line, LineChart


class Axis(NamedTuple):
    start: float
    end: float
    ticks: list[float]

    def x(self, value: float) -> str:
        return f"{100 * self._fraction(value):.2f}%"

    def y(self, value: float) -> str:
        return f"{100 - 100 * self._fraction(value):.2f}%"

    def _fraction(self, value: float) -> float:
        return min(max((value - self.start) / (self.end - self.start), 0), 1)


class Bars(NamedTuple):
    title: str
    bars: list[Bar]
    legend: dict[str, str]  # The CSS class of each release, in a chart of two.
    axis: Axis
    limit: float | None
    note: str


class Mark(NamedTuple):
    """One run in a trend."""

    at: datetime
    link: str
    failed: bool


class Lines(NamedTuple):
    title: str
    labels: list[str]
    positions: list[str]
    lines: Sequence[Line]
    legend: dict[str, str]  # The CSS classes of each line.
    axis: Axis
    limit: float | None
    note: str
    marks: Sequence[Mark] = ()
    time_format: str = ""  # How live.js rewrites the marks' labels in local time.


def axis(values: Iterable[float | None], *, from_zero: bool = True) -> Axis:
    """Return an axis that covers the values with about four steps between round numbers."""
    finite = [v for v in values if v is not None and math.isfinite(v)]
    if from_zero or not finite:
        finite.append(0)
    raw_step = (max(finite) - min(finite)) / 4 or abs(max(finite)) / 100 or 0.25
    power = 10 ** math.floor(math.log10(raw_step))
    step = next(power * times for times in (1, 2, 2.5, 5, 10) if power * times >= raw_step)
    first = math.floor(min(finite) / step)
    last = max(math.ceil(max(finite) / step - 1e-9), first + 1)
    return Axis(first * step, last * step, [n * step for n in range(first, last + 1)])


def bars(title: str, rows: list[Bar], limit: float | None = None, note: str = "") -> Bars:
    values = [limit, *(value for row in rows for value in (row.value, row.high))]
    return Bars(title, rows, _release_styles(row.series for row in rows), axis(values), limit, note)


def lines(
    title: str,
    labels: list[str],
    series: Sequence[Line],
    limit: float | None = None,
    note: str = "",
) -> Lines:
    positions = [f"{100 * (n + 0.5) / len(labels):.2f}%" for n in range(len(labels))]
    label_step = math.ceil(len(labels) * max(map(len, labels)) / 30)
    shown = [label if n % label_step == 0 else "" for n, label in enumerate(labels)]
    values = [limit, *(value for line in series for value in line.values)]
    return Lines(title, shown, positions, series, _line_styles(series), axis(values), limit, note)


def trend(title: str, marks: list[Mark], series: Sequence[Line], note: str) -> Lines:
    is_one_day = marks[-1].at - marks[0].at < timedelta(days=1)
    labels = [mark.at.strftime("%H:%M UTC" if is_one_day else "%b %d UTC") for mark in marks]
    chart = lines(title, labels, series, note=note)
    return chart._replace(marks=marks, time_format="clock" if is_one_day else "day")


def layout(chart: BarChart | LineChart) -> Bars | Lines:
    """Compute the axes of a check's chart."""
    return bars(*chart) if isinstance(chart, BarChart) else lines(*chart)


def format_number(value: float) -> str:
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def _release_styles(names: Iterable[str]) -> dict[str, str]:
    return dict(zip(filter(None, dict.fromkeys(names)), ("second", "first"), strict=False))


def _line_styles(series: Sequence[Line]) -> dict[str, str]:
    """In a chart of two releases each has a colour, and its second line is dashed."""
    colours, styles = _release_styles(line.series for line in series), dict[str, str]()
    for line in series:
        if colour := colours.get(line.series):
            styles[line.name] = f"{colour} dashed" if colour in styles.values() else colour
        else:
            colour = "second" if styles else "first"
            styles[line.name] = "limit" if line.name == "limit" else colour
    return styles
