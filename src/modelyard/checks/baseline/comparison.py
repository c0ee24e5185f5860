"""Decides whether timings are slower than a baseline's stored timings.

A shared machine's speed varies by more than the slowdowns that matter. So a fixed calibration task,
stored as `yardstick`, is timed beside each sample, and the sample is normalized by it.
"""

import math
from collections.abc import Sequence
from typing import Literal, NamedTuple

import numpy as np

from modelyard.schemas.regression import Measurement, TimingMethod

ROUNDS = 3  # A baseline samples every round. A run continues only while it looks slower.
_BLOCKS = 5
LARGE_SPEED_UP = 0.8
# A model's time scales with the calibration time to about this power. Recorded timings fit best
# at 0.75 for a decoder, and at 0.9 for ResNet-50.
_CALIBRATION_EXPONENT = 0.8
_MAX_MACHINE_SLOWDOWN = 2  # Beyond this, the normalization is too rough to judge by.
_CONTENDED = 1.25  # The calibration task's wall time over its CPU time. On free cores it is near 1.

Finding = Literal["same", "faster", "slower", "machine", "contended"]


class Comparison(NamedTuple):
    method: TimingMethod
    finding: Finding
    change: float  # The relative change in normalized time.
    machine: float  # The relative change in calibration time.
    noise: float  # The standard error of `change`, or for pairs half the width of its bounds.
    is_settled: bool  # Whether no more rounds are needed.


class _Series(NamedTuple):
    seconds: list[float]
    yardstick: list[float]


def level(seconds: Sequence[float]) -> float:
    return float(np.median(seconds))


def compare(
    current: Measurement, baseline: Measurement, tolerance: float, *, on_these_cores: bool = True
) -> Comparison:
    """Compare by wall time, or by CPU time if other processes contended for the cores.

    CPU time cannot clear a model by itself. It leaves out waiting, and spinning threads use less of
    it under contention. So a slowdown that shows only in wall time is then left undecided. With
    no CPU time, so is any slowdown, if the baseline had the cores to itself.
    """
    wall = by_wall_time(current, baseline, tolerance, on_these_cores=on_these_cores)
    if not (on_these_cores and _was_contended(current)):
        return wall
    if not (current.cpu_seconds and baseline.cpu_seconds):
        had_free_cores = baseline.cpu_yardstick and not _was_contended(baseline)
        is_undecided = had_free_cores and wall.finding == "slower"
        return wall._replace(finding="contended") if is_undecided else wall
    cpu = by_cpu_time(current, baseline, tolerance)
    is_settled = wall.is_settled and cpu.is_settled
    if cpu.finding == "slower":
        return cpu
    if wall.finding in ("slower", "machine"):
        return wall._replace(finding="contended")
    if wall.finding == "faster":  # CPU time cannot show this, since it also falls with spinning.
        return wall
    return cpu._replace(finding="same", is_settled=is_settled)


def by_wall_time(
    current: Measurement, baseline: Measurement, tolerance: float, *, on_these_cores: bool = True
) -> Comparison:
    """Work that runs on a GPU or another machine is not normalized."""
    now, then = (_Series(each.seconds, each.yardstick) for each in (current, baseline))
    exponent = _CALIBRATION_EXPONENT if on_these_cores else 0
    return _compare("wall time", now, then, tolerance, exponent)


def by_cpu_time(current: Measurement, baseline: Measurement, tolerance: float) -> Comparison:
    now, then = (_Series(each.cpu_seconds, each.cpu_yardstick) for each in (current, baseline))
    return _compare("cpu time", now, then, tolerance, _CALIBRATION_EXPONENT)


def _was_contended(series: Measurement) -> bool:
    if not series.cpu_yardstick:
        return False
    return level(series.yardstick) > _CONTENDED * level(series.cpu_yardstick)


def _compare(
    method: TimingMethod, current: _Series, baseline: _Series, tolerance: float, exponent: float
) -> Comparison:
    after, before = (
        list(np.divide(each.seconds, np.power(each.yardstick, exponent)))
        for each in (current, baseline)
    )
    change = level(after) / level(before)
    machine = level(current.yardstick) / level(baseline.yardstick)
    noise = math.hypot(_standard_error(after), _standard_error(before))
    is_slower = level(current.seconds) > (1 + tolerance) * level(baseline.seconds)
    finding: Finding = "same"
    if is_slower and machine >= _MAX_MACHINE_SLOWDOWN:
        finding = "machine"
    elif change > 1 + max(tolerance, 2 * noise):
        finding = "slower"
    elif change < LARGE_SPEED_UP * (1 - 2 * noise):
        finding = "faster"
    is_settled = change <= 1 + tolerance and finding != "machine"
    return Comparison(method, finding, change - 1, machine - 1, noise, is_settled)


def _standard_error(seconds: Sequence[float]) -> float:
    """Estimate the standard error from blocks, since neighboring samples have correlated noise."""
    levels = [
        math.log(level(list(block)))
        for block in np.array_split(seconds, min(_BLOCKS, len(seconds)))
    ]
    return float(np.std(levels, ddof=1) / math.sqrt(len(levels)))
