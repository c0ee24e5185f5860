"""The engine's loop, on its own thread.

transformers cannot add a sequence to a running batch for every kind of cache. So when others are
waiting, the batch is preempted, and its sequences are prefilled again together with the new ones.
"""

import time
import traceback
from collections import deque
from dataclasses import dataclass
from queue import SimpleQueue

from modelyard.core.errors import ModelyardError
from modelyard.engines.connection import engine_failed
from modelyard.engines.decoding.output_processor import OutputProcessor, require_finite
from modelyard.engines.decoding.requests import OnOutputs, RequestState, StepOutputs
from modelyard.engines.sampler import Floats
from modelyard.engines.transformers.model_runner import TransformersRunner
from modelyard.schemas.generation import Delta

_POSITIONS_SCORED_PER_STEP = 512
# A batch decodes for this many times as long as its prefill took before it may be preempted.
_MIN_DECODE_PER_PREFILL = 2


@dataclass(eq=False)
class _Sequence:
    request: RequestState
    token_ids: list[int]  # For scoring, the prompt up to the next token to score.
    processor: OutputProcessor | None = None  # None if it is scored.
    is_finished: bool = False

    @property
    def is_active(self) -> bool:
        return not (self.is_finished or self.request.closed)


class TransformersLoop:
    def __init__(self, runner: TransformersRunner, context: int, on_outputs: OnOutputs) -> None:
        self.input_queue: SimpleQueue[RequestState] = SimpleQueue()
        self._runner, self._context, self._on_outputs = runner, context, on_outputs
        self._waiting: deque[_Sequence] = deque()

    def run(self) -> None:
        batch: list[_Sequence] = []
        while True:
            self._waiting = deque(each for each in self._waiting if each.is_active)
            preempted = [each for each in batch if each.is_active]
            while not (self._waiting or preempted) or not self.input_queue.empty():
                self._add(self.input_queue.get())
            self._waiting += preempted
            batch = self._next_batch()
            try:
                self._decode(batch) if batch[0].processor else self._score(batch[0])
            except Exception as error:  # Such as running out of GPU memory.
                traceback.print_exc()
                failure = engine_failed(f"failed: {type(error).__name__}: {error!s:.200}")
                self._fail([each.request for each in batch if each.is_active], failure)

    def _add(self, request: RequestState) -> None:
        if request.scoring:
            self._waiting.append(_Sequence(request, request.prompt[: request.scoring.first]))
        self._waiting += (_Sequence(request, list(request.prompt), p) for p in request.unstarted)

    def _next_batch(self) -> list[_Sequence]:
        """Take the sequence that has waited longest, and all that can be batched with it."""
        first = self._waiting.popleft()

        def can_join(other: _Sequence) -> bool:
            is_as_long = len(other.token_ids) == len(first.token_ids)
            fits = self._runner.can_pad or (self._runner.can_batch and is_as_long)
            return bool(first.processor and other.processor and fits)

        batch = [first, *filter(can_join, self._waiting)]
        self._waiting = deque(other for other in self._waiting if not can_join(other))
        return batch

    def _decode(self, batch: list[_Sequence]) -> None:
        started, preempt_at = time.monotonic(), None

        def step(logits: Floats) -> list[int] | None:
            nonlocal preempt_at
            now = time.monotonic()
            preempt_at = preempt_at or now + _MIN_DECODE_PER_PREFILL * (now - started)
            for sequence, row in zip(batch, logits, strict=True):
                if sequence.is_active:
                    self._sample(sequence, row)
            self._flush(batch)
            others_wait = bool(self._waiting) or not self.input_queue.empty()
            if (others_wait and now > preempt_at) or not any(each.is_active for each in batch):
                return None
            return [sequence.token_ids[-1] for sequence in batch]

        # A finished sequence keeps its row, which must not run past the context.
        max_steps = self._context - max(len(sequence.token_ids) for sequence in batch)
        self._runner.generate([sequence.token_ids for sequence in batch], max_steps, step)

    def _sample(self, sequence: _Sequence, logits: Floats) -> None:
        assert sequence.processor
        try:
            require_finite(logits)
            delta = sequence.processor.next_delta(logits)
        except ModelyardError as error:  # Only this request fails.
            return self._fail([sequence.request], error)
        sequence.token_ids.append(delta.tokens[0].id)
        sequence.is_finished = delta.finish is not None
        return sequence.request.buffer.append(delta)

    def _score(self, sequence: _Sequence) -> None:
        request, first = sequence.request, len(sequence.token_ids)
        assert request.scoring
        targets = request.prompt[first : first + _POSITIONS_SCORED_PER_STEP]
        sequence.token_ids += targets
        logits = self._runner.last_logits(sequence.token_ids[:-1], len(targets))
        require_finite(logits)
        tokens = list(map(request.scoring.score, targets, logits))
        sequence.is_finished = len(sequence.token_ids) == len(request.prompt)
        request.buffer.append(
            Delta(0, tokens=tokens, finish="length" if sequence.is_finished else None)
        )
        self._flush([sequence])

    def _flush(self, batch: list[_Sequence]) -> None:
        requests = {sequence.request for sequence in batch if sequence.request.buffer}
        if outputs := StepOutputs({r: r.flush() for r in requests if r.should_flush()}):
            self._on_outputs(outputs)

    def _fail(self, requests: list[RequestState], error: ModelyardError) -> None:
        for request in requests:
            request.closed = True
        self._on_outputs(dict.fromkeys(requests, error))
