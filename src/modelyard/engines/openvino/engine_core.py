"""The engine's loop, on its own thread: schedule a batch, run the forward pass, and sample."""

import time
from queue import SimpleQueue

from modelyard.core.errors import ModelyardError
from modelyard.engines.decoding.output_processor import OutputProcessor, require_finite
from modelyard.engines.decoding.requests import OnOutputs, RequestState, StepOutputs
from modelyard.engines.openvino.model_runner import ModelRunner
from modelyard.engines.openvino.scheduler import ScheduledChunk, Sequence, SequenceScheduler
from modelyard.engines.openvino.speculation.speculator import Speculator
from modelyard.engines.sampler import Floats
from modelyard.schemas.generation import Delta


class EngineCore:
    def __init__(
        self,
        runner: ModelRunner,
        num_blocks: int,
        speculator: Speculator | None,
        on_outputs: OnOutputs,
    ) -> None:
        self.input_queue: SimpleQueue[RequestState] = SimpleQueue()
        self._runner, self._speculator, self._on_outputs = runner, speculator, on_outputs
        self._scheduler = SequenceScheduler(num_blocks, runner.copy_block)
        self._requests: dict[Sequence, RequestState] = {}
        self._processors: dict[Sequence, OutputProcessor] = {}

    def run(self) -> None:
        while True:
            for sequence in [s for s, request in self._requests.items() if request.closed]:
                self._remove(sequence)
            while not self._requests or not self.input_queue.empty():
                self._add(self.input_queue.get())
            if outputs := self._step():
                self._on_outputs(outputs)

    def _add(self, request: RequestState) -> None:
        if request.scoring:  # The last token is predicted, but predicts nothing.
            sequence = Sequence(request.prompt[:-1], logits_from=request.scoring.first - 1)
            self._requests[sequence] = request
        else:
            sequence = self._register(Sequence(list(request.prompt)), request)
        self._scheduler.add(sequence)

    def _step(self) -> StepOutputs:
        batch = self._scheduler.schedule()
        if self._speculator and self._can_speculate(batch):
            return self._speculative_step(self._speculator, batch[0])
        if self._speculator:
            self._speculator.record_other(sum(chunk.end - chunk.start for chunk in batch))
        return self._process(batch, self._runner.forward(batch))

    def _can_speculate(self, batch: list[ScheduledChunk]) -> bool:
        """Return whether one sequence is decoding alone. A batch leaves no time to spare."""
        sequence, start, *_ = batch[0]
        request = self._requests[sequence]
        is_decoding = len(request.prompt) <= start == len(sequence.token_ids) - 1
        return len(batch) == 1 and is_decoding and request.speculative

    def _speculative_step(self, speculator: Speculator, chunk: ScheduledChunk) -> StepOutputs:
        draft = speculator.draft(chunk.sequence, self._processors[chunk.sequence].tokens_left - 1)
        chunk, started = self._scheduler.with_draft(chunk, draft), time.perf_counter()
        logits = self._runner.forward([chunk])
        seconds, outputs = time.perf_counter() - started, self._process([chunk], logits)
        sampled = chunk.sequence.token_ids[chunk.start + 1 :]
        speculator.record(chunk.end - chunk.start, seconds, sampled)
        return outputs

    def _process(self, batch: list[ScheduledChunk], all_logits: list[Floats]) -> StepOutputs:
        outputs, updated = StepOutputs(), set()
        for chunk, logits in zip(batch, all_logits, strict=True):
            self._scheduler.mark_computed(chunk)
            request = self._requests[chunk.sequence]
            if request.closed or chunk.end <= chunk.sequence.first_logits:
                continue
            try:
                if request.scoring:
                    request.buffer.append(self._score(chunk, request, logits))
                else:
                    self._decode(chunk, request, logits)
                updated.add(request)
            except ModelyardError as error:  # Only this request fails.
                outputs[request], request.closed = error, True
        for request in updated - outputs.keys():
            if request.should_flush():
                outputs[request] = request.flush()
        return outputs

    def _decode(self, chunk: ScheduledChunk, request: RequestState, logits: Floats) -> None:
        """Sample a token, and one more for as long as the sampled tokens equal the draft's."""
        sequence = chunk.sequence
        request.buffer += self._sample(sequence, request, logits[0])
        for guess, row in zip(chunk.draft, logits[1:], strict=True):
            if sequence not in self._requests or sequence.token_ids[-1] != guess:
                return
            self._scheduler.mark_computed(chunk)
            request.buffer += self._sample(sequence, request, row)

    def _sample(self, parent: Sequence, request: RequestState, logits: Floats) -> list[Delta]:
        """Append a token to a sequence. Right after prefill, fork it for each further choice."""
        require_finite(logits)
        sequences = [parent]
        while request.unstarted:
            sequences.append(self._register(self._scheduler.fork(parent), request))
        deltas = [self._processors[sequence].next_delta(logits) for sequence in sequences]
        for sequence, delta in zip(sequences, deltas, strict=True):
            sequence.token_ids.append(delta.tokens[0].id)
            if delta.finish:
                self._remove(sequence)
        return deltas

    def _score(self, chunk: ScheduledChunk, request: RequestState, logits: Floats) -> Delta:
        """Score the prompt tokens that a chunk predicts, so that no logits outlive the step."""
        assert request.scoring
        require_finite(logits)
        targets = request.prompt[chunk.end + 1 - len(logits) : chunk.end + 1]
        tokens = list(map(request.scoring.score, targets, logits))
        chunk.sequence.logits_from = chunk.end  # If it is preempted, these are not scored again.
        if chunk.end < len(chunk.sequence.token_ids):
            return Delta(0, tokens=tokens)
        self._remove(chunk.sequence)
        return Delta(0, tokens=tokens, finish="length")

    def _register(self, sequence: Sequence, request: RequestState) -> Sequence:
        self._requests[sequence], self._processors[sequence] = request, request.unstarted.pop(0)
        return sequence

    def _remove(self, sequence: Sequence) -> None:
        self._scheduler.remove(sequence)
        del self._requests[sequence]
        self._processors.pop(sequence, None)
