"""Counts the tokens that a reply spends on reasoning."""

from collections.abc import Callable, Collection, Iterator

from modelyard.schemas.generation import Delta
from modelyard.serving.output_parser import OutputParser


class ReasoningCounter:
    """Sets `reasoning_count`. A reply that reasons does so until its answer's first token.

    A delta can hold many tokens, so the counter has a parser of its own and feeds it one at a time.
    """

    def __init__(
        self, parser: OutputParser, decode: Callable[[list[int]], str], end_tokens: Collection[int]
    ) -> None:
        self._parser, self._decode, self._end_tokens = parser, decode, end_tokens
        self._has_reasoned = self._is_done = False
        self._pending = 0  # Opening markers count only once some reasoning follows them.

    def parse(self, delta: Delta) -> None:
        if self._is_done:
            return
        for piece in self._split(delta):
            self._parser.parse(piece)
            self._has_reasoned = self._has_reasoned or bool(piece.reasoning)
            if piece.text:
                self._is_done = True
                break
            self._pending += piece.count
        if self._has_reasoned:
            delta.reasoning_count, self._pending = self._pending, 0

    def _split(self, delta: Delta) -> Iterator[Delta]:
        for token in delta.tokens:
            if token.id in self._end_tokens:
                return
            if len(delta.tokens) > 1:
                yield Delta(delta.index, self._decode([token.id]), count=1)
        if len(delta.tokens) <= 1:
            yield Delta(delta.index, delta.text, count=delta.count)
