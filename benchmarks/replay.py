"""Nights simulated from recorded timings, judged by the product's own rules."""

import random
from collections import Counter
from collections.abc import Callable

from modelyard.checks.baseline import comparison, paired
from modelyard.checks.baseline.timings import LatencyCheck
from modelyard.schemas.regression import Measurement
from modelyard.schemas.suites import Latency

Rule = Callable[[Measurement, Measurement, float], comparison.Comparison]

_ROUND = LatencyCheck.min_samples_per_round
_STORED = _ROUND * comparison.ROUNDS
_TOLERANCE = Latency().tolerance
MIN_SAMPLES = 2 * paired.MIN_PAIRS_PER_ROUND * paired.ROUNDS + len(paired.ORDER)


def replay_stored(
    rule: Rule, accepted: Measurement, later: Measurement, slowdown: float, nights: int = 1000
) -> Counter[str]:
    """Take each night's baseline from `accepted`, and its run from another stretch of `later`."""
    chance, findings = random.Random(0), Counter[str]()
    while findings.total() < nights:
        first, second = (chance.randrange(len(e.seconds) - _STORED) for e in (accepted, later))
        if accepted is later and abs(first - second) < _STORED:
            continue
        baseline = _stretch(accepted, first, _STORED, 1)
        for count in range(_ROUND, _STORED + 1, _ROUND):
            found = rule(_stretch(later, second, count, slowdown), baseline, _TOLERANCE)
            if found.is_settled:
                break
        findings[found.finding] += 1
    return findings


def replay_paired(series: Measurement, slowdown: float) -> Counter[str]:
    """Start a night at every pair, with each replica as the baseline in turn.

    Two replicas of one artifact took the samples, in `paired.ORDER`.
    """
    sides: tuple[list[float], list[float]] = [], []
    for index, seconds in enumerate(series.seconds):
        sides[paired.ORDER[index % len(paired.ORDER)]].append(seconds)
    findings, step = Counter[str](), paired.MIN_PAIRS_PER_ROUND
    for current, baseline in (sides, sides[::-1]):
        for start in range(len(current) - step * paired.ROUNDS + 1):
            for end in range(start + step, start + step * paired.ROUNDS + 1, step):
                slowed = [slowdown * each for each in current[start:end]]
                if (found := paired.compare(slowed, baseline[start:end], _TOLERANCE)).is_settled:
                    break
            findings[found.finding] += 1
    return findings


def _stretch(series: Measurement, start: int, count: int, slowdown: float) -> Measurement:
    """The slowdown is more work, so it lengthens the wall time and the CPU time alike."""
    part = slice(start, start + count)
    return Measurement(
        value=0,
        seconds=[slowdown * each for each in series.seconds[part]],
        yardstick=series.yardstick[part],
        cpu_seconds=[slowdown * each for each in series.cpu_seconds[part]],
        cpu_yardstick=series.cpu_yardstick[part],
    )
