"""A small model with the same vocabulary, whose likeliest tokens are the guesses."""

from collections.abc import Iterator

import numpy as np

from modelyard.engines.openvino.reader import Reader
from modelyard.engines.openvino.speculation.guesses import Guess

# The confidence of a guess, by the least probability that the draft model gives it.
_CONFIDENCE_BY_PROBABILITY = {0.9: 0.95, 0.7: 0.8, 0.5: 0.6, 0.3: 0.45, 0.0: 0.25}


class DraftModel:
    def __init__(self, reader: Reader, vocab_size: int) -> None:
        """`vocab_size` is the served model's. The two may pad their embeddings differently."""
        self._reader, self._vocab_size = reader, min(vocab_size, reader.vocab_size)

    def num_missing(self, token_ids: list[int]) -> int:
        """Return how many tokens it must compute before its first guess."""
        return len(token_ids) - self._reader.num_cached(self._readable(token_ids))

    def prefill(self, token_ids: list[int]) -> None:
        self._reader.next_logits(self._readable(token_ids))

    def guesses(self, token_ids: list[int]) -> Iterator[Guess]:
        """Yield one guess after another. Each costs a step of the draft model."""
        token_ids = self._readable(token_ids)
        while True:
            logits = self._reader.next_logits(token_ids)[: self._vocab_size]
            token_ids.append(id := int(logits.argmax()))
            yield Guess(id, _confidence(1 / np.exp(logits - logits[id]).sum()))

    def _readable(self, token_ids: list[int]) -> list[int]:
        clamped: list[int] = np.minimum(token_ids, self._vocab_size - 1).tolist()
        return clamped


def _confidence(probability: float) -> float:
    table = _CONFIDENCE_BY_PROBABILITY
    return next((table[least] for least in table if probability >= least), 0)  # NaN matches none.
