"""Rendering for the dialects whose reply is a list of typed blocks, streamed as named events."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import to_json

from modelyard.schemas.generation import Call, Delta
from modelyard.serving.protocol.base import Json, Renderer
from modelyard.serving.text_endpoint import PreparedRequest

Events = Iterator[Json]  # Each has a `type`, which is also its name in the stream.


@dataclass(slots=True)
class ReplyBlock:
    """A run of reasoning, a run of text, or one tool call, whose text is its arguments."""

    index: int
    kind: Literal["reasoning", "text", "call"]
    call: Call | None = None
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


class BlockRenderer(Renderer):
    """Splits one reply into blocks. In a stream, each block closes before the next one opens.

    A whole reply takes the same steps as a stream, so the two cannot disagree.
    """

    def __init__(self, prepared: PreparedRequest) -> None:
        super().__init__(prepared)
        self.blocks: list[ReplyBlock] = []
        self.ending: Delta | None = None  # the delta that finished the reply, once it has come

    def whole(self, replies: list[Delta]) -> Json:
        (reply,) = replies
        for _ in self._events(reply):
            pass
        return self.body()

    def stream_delta(self, delta: Delta) -> bytes:
        return self.frames(self._events(delta))

    def frames(self, events: Iterable[Json]) -> bytes:
        return b"".join(
            b"event: %b\ndata: %b\n\n" % (event["type"].encode(), to_json(event))
            for event in events
        )

    @abstractmethod
    def body(self) -> Json:
        """Return the whole response, once the reply has ended."""

    @abstractmethod
    def open_block(self, block: ReplyBlock) -> Events:
        """Yield the events that start a block, which is still empty."""

    @abstractmethod
    def extend_block(self, block: ReplyBlock, piece: str) -> Events:
        """Yield the events that add text to the open block."""

    @abstractmethod
    def close_block(self, block: ReplyBlock) -> Events:
        """Yield the events that end a block. `ending` is set only for the reply's last block."""

    def _events(self, delta: Delta) -> Events:
        if delta.reasoning:
            yield from self._write(ReplyBlock(len(self.blocks), "reasoning"), delta.reasoning)
        if delta.text:
            yield from self._write(ReplyBlock(len(self.blocks), "text"), delta.text)
        for call in delta.calls:
            yield from self._write(ReplyBlock(len(self.blocks), "call", call), call.arguments)
        if delta.finish:
            if not self.blocks:  # Clients read the first block without checking that there is one.
                yield from self._open(ReplyBlock(0, "text"))
            self.ending = delta
            yield from self.close_block(self.blocks[-1])

    def _write(self, block: ReplyBlock, piece: str) -> Events:
        """Add the piece to the open block if it is of the same kind, or else to this new one."""
        if block.call or not self.blocks or self.blocks[-1].kind != block.kind:
            yield from self._open(block)
        self.blocks[-1].pieces.append(piece)
        yield from self.extend_block(self.blocks[-1], piece)

    def _open(self, block: ReplyBlock) -> Events:
        if self.blocks:
            yield from self.close_block(self.blocks[-1])
        self.blocks.append(block)
        yield from self.open_block(block)
