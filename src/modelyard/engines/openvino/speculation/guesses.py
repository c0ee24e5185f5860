"""A drafter's guesses, and how often they have been right."""

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

_PRIOR_WEIGHT = 4  # In guesses.
_DECAY = 0.97  # For each guess, so that the rates follow a reply that starts or stops quoting.


class Guess(NamedTuple):
    token_id: int
    confidence: float  # The drafter's own estimate that it is right, if the guesses before it are.


class AcceptanceRates:
    """The share of one drafter's guesses that were right in one reply, for each confidence."""

    def __init__(self) -> None:
        self._hits, self._trials = (
            defaultdict[float, float](float),
            defaultdict[float, float](float),
        )

    def of(self, confidence: float) -> float:
        hits = self._hits[confidence] + _PRIOR_WEIGHT * confidence
        return hits / (self._trials[confidence] + _PRIOR_WEIGHT)

    def update(self, guesses: Iterable[Guess], sampled: Iterable[int]) -> None:
        """Count the guesses up to the first wrong one, whether or not the step computed them."""
        for (token_id, confidence), actual in zip(guesses, sampled, strict=False):
            self._hits[confidence] = _DECAY * self._hits[confidence] + (token_id == actual)
            self._trials[confidence] = _DECAY * self._trials[confidence] + 1
            if token_id != actual:
                return
