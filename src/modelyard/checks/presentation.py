"""The shapes in which a check presents its evidence. The terminal and the web pages draw them."""

from collections.abc import Sequence
from typing import Literal, NamedTuple


class ReportRow(NamedTuple):
    measured: str
    limit: str = ""
    name: str = ""
    verdict: str = ""


class KeyMetric(NamedTuple):
    """A number that two releases can be compared on."""

    label: str
    value: float
    template: str = "{:.3g}"
    better: Literal["higher", "lower"] | None = None
    interval: tuple[float, float] | None = None  # At 95%.


class Bar(NamedTuple):
    label: str
    text: str
    value: float | None
    low: float | None = None
    high: float | None = None
    tone: str = ""  # A verdict, or `quiet` for what is not the release's own result.
    series: str = ""  # Its release, in a chart of two.


class BarChart(NamedTuple):
    title: str
    bars: list[Bar]
    limit: float | None = None
    note: str = ""


class Line(NamedTuple):
    name: str
    values: Sequence[float | None]
    series: str = ""  # Its release, in a chart of two.


class LineChart(NamedTuple):
    title: str
    labels: list[str]
    lines: Sequence[Line]
    limit: float | None = None
    note: str = ""


Chart = BarChart | LineChart


class Table(NamedTuple):
    header: Sequence[str]
    rows: Sequence[Sequence[str]]


class SampleReply(NamedTuple):
    prompt: str
    reply: str
    note: str
    other: str | None = None  # The reply of the release that it is compared with.


class Samples(NamedTuple):
    title: str
    replies: list[SampleReply]  # The most important first.
    columns: tuple[str, str | None] = ("", None)  # The releases that gave `reply` and `other`.
    download: str | None = None  # The API path of the full list.


def tone_against(value: float, limit: float) -> str:
    return "failed" if value > limit else "passed"
