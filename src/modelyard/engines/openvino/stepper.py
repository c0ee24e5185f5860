"""The loop that turns requests into steps of the model, on a thread of its own."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from queue import SimpleQueue

from modelyard.domain.errors import ModelyardError
from modelyard.domain.generation import Delta
from modelyard.engines.connection import engine_failed
from modelyard.engines.openvino.model import Model
from modelyard.engines.openvino.sampler import Floats
from modelyard.engines.openvino.scheduler import Scheduler, Sequence
from modelyard.engines.openvino.writer import Writer


@dataclass(eq=False)
class Request:
    prompt: list[int]
    unstarted: list[Writer]
    ended: bool = False  # set from any thread
    writers: dict[Sequence, Writer] = field(default_factory=dict)


Made = dict[Request, list[Delta] | ModelyardError]


class Stepper:
    def __init__(self, model: Model, blocks: int, deliver: Callable[[Made], object]) -> None:
        self.inbox: SimpleQueue[Request] = SimpleQueue()
        self._model, self._deliver = model, deliver
        self._scheduler = Scheduler(blocks, model.copy_block)
        self._owners: dict[Sequence, Request] = {}

    def run(self) -> None:
        while True:
            for sequence in [s for s, request in self._owners.items() if request.ended]:
                self._drop(sequence)
            while not self._owners or not self.inbox.empty():
                request = self.inbox.get()
                self._scheduler.add(self._start(Sequence(list(request.prompt)), request))
            self._deliver(self._step())

    def _step(self) -> Made:
        pieces, made = self._scheduler.plan(), Made()
        for piece, logits in zip(pieces, self._model.run(pieces), strict=True):
            self._scheduler.note_read(piece)
            request = self._owners[piece.sequence]
            if request.ended or piece.end < len(piece.sequence.ids):
                continue
            try:
                deltas = self._write(piece.sequence, request, logits)
            except ModelyardError as error:  # it ends this request alone
                made[request], request.ended = error, True
            else:
                earlier = made.get(request)
                made[request] = [*earlier, *deltas] if isinstance(earlier, list) else deltas
        return made

    def _write(self, read: Sequence, request: Request, logits: Floats) -> list[Delta]:
        """The prompt is read once, and then forks for each further reply."""
        if not math.isfinite(logits.max()):
            raise engine_failed("gave logits that are not finite")
        sequences = [read]
        while request.unstarted:
            sequences.append(self._start(self._scheduler.fork(read), request))
        deltas = [request.writers[sequence].write(logits) for sequence in sequences]
        for sequence, delta in zip(sequences, deltas, strict=True):
            sequence.ids.append(delta.tokens[0].id)
            if delta.finish:
                self._drop(sequence)
        return deltas

    def _start(self, sequence: Sequence, request: Request) -> Sequence:
        self._owners[sequence], request.writers[sequence] = request, request.unstarted.pop(0)
        return sequence

    def _drop(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self._owners[sequence]
