"""A request inside a replica, as its routes and its engine's thread share it."""

import math
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue
from typing import NamedTuple, Protocol

from modelyard.core.errors import ModelyardError
from modelyard.engines.decoding.output_processor import OutputProcessor
from modelyard.engines.sampler import Floats
from modelyard.schemas.generation import Delta, Token

# Sending takes a core from the model, so the tokens of a non-streaming request are buffered.
_FLUSH_INTERVAL_SECONDS = 0.2


class Scoring(NamedTuple):
    first: int  # The index of the first token to score.
    score: Callable[[int, Floats], Token]


@dataclass(eq=False)
class RequestState:
    prompt: list[int]
    unstarted: list[OutputProcessor]  # One for each of the `n` choices that has no sequence yet.
    streamed: bool
    scoring: Scoring | None = None  # If set, the prompt is scored and nothing is sampled.
    speculative: bool = True  # Whether the engine may check drafts for it.
    closed: bool = False  # Any thread may set this, to abort the request.
    buffer: list[Delta] = field(default_factory=list)
    flushed_at: float = -math.inf

    def should_flush(self) -> bool:
        is_due = time.monotonic() - self.flushed_at > _FLUSH_INTERVAL_SECONDS
        return self.streamed or is_due or any(delta.finish for delta in self.buffer)

    def flush(self) -> list[Delta]:
        deltas, self.buffer, self.flushed_at = self.buffer, [], time.monotonic()
        return deltas


StepOutputs = dict[RequestState, list[Delta] | ModelyardError]
OnOutputs = Callable[[StepOutputs], object]


class DecodingLoop(Protocol):
    input_queue: SimpleQueue[RequestState]

    def run(self) -> None:
        """Serve the queue forever, on this thread. Drop a request once it is `closed`."""
