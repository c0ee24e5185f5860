"""Teacher forcing: the model's logits for a reply that has already been generated."""

from collections.abc import Iterator
from pathlib import Path

from modelyard.engines.openvino.kv_cache import blocks_needed
from modelyard.engines.openvino.model_runner import ModelRunner
from modelyard.engines.openvino.scheduler import (
    MAX_PREFILL_TOKENS_PER_STEP,
    ScheduledChunk,
    Sequence,
)
from modelyard.engines.sampler import Floats


class Reader:
    def __init__(self, file: Path, max_length: int, threads: int, tuning: str = "exact") -> None:
        self._block_table = list(range(blocks_needed(max_length)))
        self._runner = ModelRunner(file, tuning, len(self._block_table), threads)
        self._cached_ids: list[int] = []
        self.vocab_size = self._runner.vocab_size

    def num_cached(self, prompt: list[int]) -> int:
        """Return how many of a prompt's tokens the previous call left in the KV cache."""
        limit = min(len(self._cached_ids), len(prompt) - 1)  # The last is computed for its logits.
        pairs = enumerate(zip(self._cached_ids, prompt[:limit], strict=False))
        return next((i for i, (old, new) in pairs if old != new), limit)

    def next_logits(self, prompt: list[int]) -> Floats:
        """Return the logits of the token after a prompt. The next call overwrites them."""
        return next(self.read(prompt, [0]))  # A reply's last token is never computed.

    def read(self, prompt: list[int], reply: list[int]) -> Iterator[Floats]:
        """Yield the logits that predict each reply token, reusing the previous call's prefix."""
        token_ids, first = (prompt + reply)[:-1], len(prompt) - 1
        sequence = Sequence(token_ids, block_table=self._block_table, logits_from=first)
        num_cached, self._cached_ids = self.num_cached(prompt), token_ids
        for start in range(num_cached, len(token_ids), MAX_PREFILL_TOKENS_PER_STEP):
            end = min(start + MAX_PREFILL_TOKENS_PER_STEP, len(token_ids))
            (logits,) = self._runner.forward([ScheduledChunk(sequence, start, end)])
            if end > first:
                yield from logits
