"""Prompt lookup: guess that a sequence goes on as it did when its last tokens occurred before."""

from bisect import bisect_right
from itertools import cycle, islice

from modelyard.engines.openvino.speculation.guesses import Guess

# How often a match of at least so many tokens goes on, before anything is known of the reply.
_CONFIDENCE_BY_LENGTH = {2: 0.3, 3: 0.45, 4: 0.55, 6: 0.7, 10: 0.8, 16: 0.97}
_LENGTHS = list(_CONFIDENCE_BY_LENGTH)


class PromptLookup:
    """The drafter of one sequence. It searches the reply so far as well as the prompt."""

    def __init__(self) -> None:
        self._text = ""  # One character for each token, so that `str.rfind` does the search.

    def guess(self, token_ids: list[int], count: int) -> list[Guess]:
        """Return `count` guesses from the latest of the longest matches, or none."""
        self._text += "".join(map(chr, token_ids[len(self._text) :]))
        matched = match_end = 0
        for length in _LENGTHS:
            if (start := self._text.rfind(self._text[-length:], 0, -1)) < 0:
                break
            matched, match_end = length, start + length
        if not matched:
            return []
        # A match near the end is a loop, which is guessed to repeat.
        following = islice(cycle(token_ids[match_end : match_end + count]), count)
        return [Guess(id, _confidence(length)) for length, id in enumerate(following, matched)]


def _confidence(match_length: int) -> float:
    return _CONFIDENCE_BY_LENGTH[_LENGTHS[bisect_right(_LENGTHS, match_length) - 1]]
