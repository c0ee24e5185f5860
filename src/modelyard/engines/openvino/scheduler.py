"""Continuous batching with chunked prefill, prefix caching and preemption."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from modelyard.engines.openvino.kv_cache import BLOCK_SIZE, BlockPool, blocks_needed, hash_block

# A larger budget hardly speeds up prefill, and stalls the decoding sequences for longer.
MAX_PREFILL_TOKENS_PER_STEP = 256


@dataclass(eq=False)
class Sequence:
    token_ids: list[int]  # The prompt, followed by the tokens generated so far.
    num_computed: int = 0  # How many of those tokens are in the KV cache.
    block_table: list[int] = field(default_factory=list)
    block_hashes: list[bytes] = field(default_factory=list)  # Only full blocks have one.
    # When given tokens are scored: the first position whose logits have yet to be read.
    logits_from: int | None = None

    @property
    def first_logits(self) -> int:
        """The first position whose logits are needed. For sampling, that is the last one."""
        return len(self.token_ids) - 1 if self.logits_from is None else self.logits_from

    def next_block_hash(self) -> bytes:
        start = len(self.block_hashes) * BLOCK_SIZE
        parent_hash = b"".join(self.block_hashes[-1:])
        return hash_block(parent_hash, self.token_ids[start : start + BLOCK_SIZE])


class ScheduledChunk(NamedTuple):
    """The tokens of a sequence that one step computes: a prefill chunk, or one token to decode."""

    sequence: Sequence
    start: int
    end: int  # With a draft, this is past the sequence's last token.
    draft: tuple[int, ...] = ()  # Guesses at the tokens that follow the one to decode.

    @property
    def token_ids(self) -> list[int]:
        return [*self.sequence.token_ids[self.start : self.end], *self.draft]

    @property
    def num_logits(self) -> int:
        """How many of its last positions need logits. Every chunk computes at least one."""
        return max(self.end - max(self.start, self.sequence.first_logits), 1)

    @property
    def block_table(self) -> list[int]:
        return self.sequence.block_table[: blocks_needed(self.end)]


class SequenceScheduler:
    """A first-come, first-served scheduler that allocates KV cache blocks as sequences grow.

    When no block is free, the newest sequence is preempted, and is recomputed later. So a full
    KV cache slows requests but never fails one, provided that it can hold one whole context.
    """

    def __init__(self, num_blocks: int, copy_block: Callable[[int, int], None]) -> None:
        self._pool, self._copy_block = BlockPool(num_blocks), copy_block
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def fork(self, parent: Sequence) -> Sequence:
        """Schedule a copy of a fully computed sequence. The two share their full blocks."""
        child, num_full = Sequence(list(parent.token_ids)), len(parent.block_hashes)
        if len(parent.block_table) - num_full > self._pool.num_free:
            self._waiting.appendleft(child)
            return child
        child.num_computed, child.block_hashes = parent.num_computed, list(parent.block_hashes)
        child.block_table = [self._pool.add_ref(block) for block in parent.block_table[:num_full]]
        for partial_block in parent.block_table[num_full:]:
            child.block_table.append(self._pool.allocate())
            self._copy_block(partial_block, child.block_table[-1])
        self._running.append(child)
        return child

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._free_blocks(sequence)

    def schedule(self) -> list[ScheduledChunk]:
        """Return the next step's batch, in which every running sequence has at least one token."""
        batch: list[ScheduledChunk] = []
        budget = MAX_PREFILL_TOKENS_PER_STEP
        while len(batch) < len(self._running) or (budget > 0 and self._admit_next()):
            sequence = self._running[len(batch)]
            if self._allocate_blocks(sequence):
                start = sequence.num_computed
                end = min(len(sequence.token_ids), start + max(budget, 1))
                batch.append(ScheduledChunk(sequence, start, end))
                budget -= end - start
            else:
                self._preempt_newest()
        return batch

    def with_draft(self, chunk: ScheduledChunk, draft: list[int]) -> ScheduledChunk:
        """Extend a chunk that decodes, unless the KV cache has no room. This preempts nothing."""
        if not self._allocate_blocks(chunk.sequence, len(draft)):
            return chunk
        return chunk._replace(end=chunk.end + len(draft), draft=tuple(draft))

    def mark_computed(self, chunk: ScheduledChunk) -> None:
        """Record a chunk's forward pass, and add the blocks that it filled to the prefix cache.

        Of a draft, this counts only the tokens that have been appended to the sequence. The next
        step overwrites the rest.
        """
        sequence = chunk.sequence
        sequence.num_computed = end = min(chunk.end, len(sequence.token_ids))
        for block in sequence.block_table[len(sequence.block_hashes) : end // BLOCK_SIZE]:
            sequence.block_hashes.append(sequence.next_block_hash())
            self._pool.cache(block, sequence.block_hashes[-1])

    def _admit_next(self) -> bool:
        """Start the first waiting sequence, if there is one and its blocks can be allocated."""
        if not self._waiting:
            return False
        sequence = self._waiting[0]
        self._reuse_cached_prefix(sequence)
        if not self._allocate_blocks(sequence):
            self._free_blocks(sequence)
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _reuse_cached_prefix(self, sequence: Sequence) -> None:
        # A position whose logits are needed is always recomputed.
        while sequence.num_computed + BLOCK_SIZE <= sequence.first_logits:
            block_hash = sequence.next_block_hash()
            if (block := self._pool.get_cached(block_hash)) is None:
                return
            sequence.block_table.append(self._pool.add_ref(block))
            sequence.block_hashes.append(block_hash)
            sequence.num_computed += BLOCK_SIZE

    def _preempt_newest(self) -> None:
        sequence = self._running.pop()
        self._free_blocks(sequence)
        self._waiting.appendleft(sequence)

    def _allocate_blocks(self, sequence: Sequence, draft_length: int = 0) -> bool:
        missing = blocks_needed(len(sequence.token_ids) + draft_length) - len(sequence.block_table)
        if missing > self._pool.num_free:
            return False
        sequence.block_table += [self._pool.allocate() for _ in range(missing)]
        return True

    def _free_blocks(self, sequence: Sequence) -> None:
        self._pool.free(sequence.block_table)
        sequence.num_computed, sequence.block_table, sequence.block_hashes = 0, [], []
