"""Continuous batching: which tokens of which sequences the next step reads."""

from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from modelyard.engines.openvino.blocks import BLOCK_TOKENS, Blocks, blocks_for, prefix_name

# Of prompts, in one step. More is hardly faster, and keeps running replies waiting for longer.
STEP_TOKENS = 256


@dataclass(eq=False)
class Sequence:
    ids: list[int]  # the prompt, and the reply so far
    cached: int = 0  # how many of them the cache holds
    blocks: list[int] = field(default_factory=list)
    names: list[bytes] = field(default_factory=list)  # of its full blocks

    def next_name(self) -> bytes:
        start = len(self.names) * BLOCK_TOKENS
        return prefix_name(b"".join(self.names[-1:]), self.ids[start : start + BLOCK_TOKENS])


class Piece(NamedTuple):
    sequence: Sequence
    start: int
    end: int

    @property
    def ids(self) -> list[int]:
        return self.sequence.ids[self.start : self.end]

    @property
    def blocks(self) -> list[int]:
        return self.sequence.blocks[: blocks_for(self.end)]


class Scheduler:
    """Sequences take blocks as they grow. When none is left, the newest gives its own up and waits.

    So a full cache costs time and never a reply, as long as it can hold one whole context.
    """

    def __init__(self, blocks: int, copy_block: Callable[[int, int], None]) -> None:
        self._blocks, self._copy_block = Blocks(blocks), copy_block
        self._running: list[Sequence] = []
        self._waiting: deque[Sequence] = deque()

    def add(self, sequence: Sequence) -> None:
        self._waiting.append(sequence)

    def fork(self, source: Sequence) -> Sequence:
        """A twin of a sequence whose tokens are all cached. The two share its full blocks."""
        twin, full = Sequence(list(source.ids)), len(source.names)
        if len(source.blocks) - full > self._blocks.free:
            self._waiting.appendleft(twin)
            return twin
        twin.cached, twin.names = source.cached, list(source.names)
        twin.blocks = [self._blocks.share(block) for block in source.blocks[:full]]
        for partial in source.blocks[full:]:
            twin.blocks.append(self._blocks.take())
            self._copy_block(partial, twin.blocks[-1])
        self._running.append(twin)
        return twin

    def remove(self, sequence: Sequence) -> None:
        (self._running if sequence in self._running else self._waiting).remove(sequence)
        self._release(sequence)

    def plan(self) -> list[Piece]:
        pieces: list[Piece] = []
        room = STEP_TOKENS
        while len(pieces) < len(self._running) or (room > 0 and self._admit()):
            sequence = self._running[len(pieces)]
            if self._grow(sequence):
                end = min(len(sequence.ids), sequence.cached + max(room, 1))
                pieces.append(Piece(sequence, sequence.cached, end))
                room -= end - sequence.cached
            else:
                self._waiting.appendleft(self._running.pop())
                self._release(self._waiting[0])
        return pieces

    def note_read(self, piece: Piece) -> None:
        sequence = piece.sequence
        sequence.cached = piece.end
        for block in sequence.blocks[len(sequence.names) : piece.end // BLOCK_TOKENS]:
            sequence.names.append(sequence.next_name())
            self._blocks.name(block, sequence.names[-1])

    def _admit(self) -> bool:
        if not self._waiting:
            return False
        sequence = self._waiting[0]
        # Its last token is always read again, for the logits.
        while sequence.cached + BLOCK_TOKENS < len(sequence.ids):
            if (block := self._blocks.find(name := sequence.next_name())) is None:
                break
            sequence.blocks.append(self._blocks.share(block))
            sequence.names.append(name)
            sequence.cached += BLOCK_TOKENS
        if not self._grow(sequence):
            self._release(sequence)
            return False
        self._running.append(self._waiting.popleft())
        return True

    def _grow(self, sequence: Sequence) -> bool:
        missing = blocks_for(len(sequence.ids)) - len(sequence.blocks)
        if missing > self._blocks.free:
            return False
        sequence.blocks += [self._blocks.take() for _ in range(missing)]
        return True

    def _release(self, sequence: Sequence) -> None:
        self._blocks.release(sequence.blocks)
        sequence.cached, sequence.blocks, sequence.names = 0, [], []
