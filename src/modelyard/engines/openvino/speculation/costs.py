"""What a step costs on this machine, in plain steps: those that decode one token.

The costs are measured as the replica runs, since they depend on the CPU and the model. They are
far from linear, and OpenVINO takes longer over a step whose width differs from the last one's.
"""

from collections import deque
from statistics import median_low

WIDTHS = (1, 2, 3, 4, 8, 12, 16)  # How many tokens a step may compute for one sequence.
_COST_PER_EXTRA_TOKEN, _RESHAPE_COST, _DRAFT_STEP_COST = 0.22, 0.4, 0.1  # Until they are measured.
_WINDOW = 9


class RecentMedian:
    def __init__(self, prior: float) -> None:
        self.value, self._samples = prior, deque([prior], _WINDOW)

    def add(self, sample: float) -> None:
        self._samples.append(sample)
        self.value = median_low(self._samples)


class StepCosts:
    def __init__(self) -> None:
        self.reshape = RecentMedian(_RESHAPE_COST)
        self.forget()

    def forget(self) -> None:
        """Drop the costs that are measured only while they look worth paying."""
        self._by_width = {width: RecentMedian(typical_cost(width)) for width in WIDTHS}
        self.draft_step = RecentMedian(_DRAFT_STEP_COST)

    def of(self, width: int, previous_width: int) -> float:
        return self._by_width[width].value + (self.reshape.value if width != previous_width else 0)

    def to_choose(self, width: int, previous_width: int) -> float:
        """Return the cost to choose a width by. Leaving plain steps also pays for the return."""
        if width == 1:
            return 1
        return self.of(width, previous_width) + (self.reshape.value if previous_width == 1 else 0)

    def add(self, width: int, previous_width: int, cost: float) -> None:
        """Record what a step with a draft was measured to cost."""
        reshape = self.reshape.value if width != previous_width else 0
        self._by_width[width].add(max(cost - reshape, 1))


def typical_cost(width: int) -> float:
    return 1 + _COST_PER_EXTRA_TOKEN * (width - 1)
