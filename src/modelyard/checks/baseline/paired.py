"""Decides whether a model is slower than its baseline, from pairs of samples taken in one run.

The two samples of a pair share the machine's state, so their ratio needs no calibration. The
estimate is the Hodges-Lehmann median of the log ratios, and its bounds come from Wilcoxon's
signed-rank test, which assumes no distribution and is not moved by a stall.

The test is group sequential: it looks after each round, and each look spends an equal share of
the error rate. So stopping early never raises that rate above `FALSE_ALARM_RATE`.
"""

import math
from collections.abc import Sequence
from functools import cache

import numpy as np

from modelyard.checks.baseline.comparison import LARGE_SPEED_UP, Comparison, Finding

FALSE_ALARM_RATE = 0.04
ROUNDS = 4
MIN_PAIRS_PER_ROUND = 8  # With fewer than 7, no outcome is significant at one look's share.
ORDER = 0, 1, 1, 0  # The sides of two pairs. They alternate, so that going first favors neither.


def compare(current: Sequence[float], baseline: Sequence[float], tolerance: float) -> Comparison:
    """Compare the pairs so far. It is settled once the bounds are on one side of the tolerance."""
    ratios = np.log(np.divide(current, baseline))
    averages = np.sort(np.add.outer(ratios, ratios)[np.triu_indices(len(ratios))]) / 2
    rank = _critical_rank(len(ratios))
    low, change, high = map(math.exp, (averages[rank], np.median(averages), averages[-1 - rank]))
    finding: Finding = "same"
    if change > 1 + tolerance and low > 1:
        finding = "slower"
    elif high < LARGE_SPEED_UP:
        finding = "faster"
    is_settled = high <= 1 + tolerance or low > 1 + tolerance
    return Comparison("paired", finding, change - 1, 0, (high - low) / 2, is_settled)


@cache
def _critical_rank(pairs: int) -> int:
    """Return the largest signed-rank sum that is significant at one look, by its exact law."""
    chances = np.ones(1)
    for rank in range(1, pairs + 1):
        chances = (np.pad(chances, (0, rank)) + np.pad(chances, (rank, 0))) / 2
    significant = int(np.searchsorted(chances.cumsum(), FALSE_ALARM_RATE / ROUNDS, side="right"))
    assert significant, "There are too few pairs."
    return significant - 1
