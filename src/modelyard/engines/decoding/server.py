"""The replica's routes. The engine runs on another thread, so /health always responds."""

import asyncio
from collections.abc import Callable, Iterable
from functools import partial

from aiohttp import web
from pydantic_core import to_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines import replica_server
from modelyard.engines.decoding import wire
from modelyard.engines.decoding.output_processor import OutputProcessor, score_token
from modelyard.engines.decoding.requests import (
    DecodingLoop,
    OnOutputs,
    RequestState,
    Scoring,
    StepOutputs,
)
from modelyard.engines.vocabulary import Vocabulary
from modelyard.schemas.generation import Delta


class DecodingServer:
    def __init__(
        self, make_loop: Callable[[OnOutputs], DecodingLoop], vocabulary: Vocabulary, context: int
    ) -> None:
        self._context, self._vocabulary = context, vocabulary
        call_soon = asyncio.get_running_loop().call_soon_threadsafe
        self._core = make_loop(lambda step: call_soon(self._dispatch, step))
        self._output_queues: dict[RequestState, asyncio.Queue[list[Delta] | ModelyardError]] = {}
        replica_server.start_critical_thread(self._core.run)

    @property
    def routes(self) -> replica_server.Routes:
        return {"/generate": self.generate, "/score": self.score}

    async def generate(self, http_request: web.Request) -> web.StreamResponse:
        prompt, options = wire.read_request(await http_request.read())
        self._validate(prompt, options.sampling.max_tokens or 1, options.logit_bias)
        grammar = None
        if options.is_constrained:
            grammar = await asyncio.to_thread(self._vocabulary.compile_grammar, options)
        processors = [
            OutputProcessor(index, prompt, options, self._vocabulary, grammar)
            for index in range(options.n)
        ]
        request = RequestState(
            prompt, processors, options.streamed, speculative=options.speculative
        )
        return await self._stream(http_request, request, options.n)

    async def score(self, http_request: web.Request) -> web.StreamResponse:
        ids, first, top = await http_request.json()
        self._validate(ids, 0, ())
        scoring = Scoring(first, partial(score_token, top=top, vocabulary=self._vocabulary))
        return await self._stream(http_request, RequestState(ids, [], False, scoring), 1)

    async def _stream(
        self, http_request: web.Request, request: RequestState, unfinished: int
    ) -> web.StreamResponse:
        queue = self._output_queues[request] = asyncio.Queue()
        response = web.StreamResponse(headers={"Content-Type": "text/event-stream"})
        try:
            self._core.input_queue.put(request)
            await response.prepare(http_request)
            while unfinished:
                if isinstance(output := await queue.get(), ModelyardError):
                    event, unfinished = replica_server.error_body(output), 0
                else:
                    event = wire.write_event(output)
                    unfinished -= sum(delta.finish is not None for delta in output)
                send = response.write if unfinished else response.write_eof
                await send(b"data: " + to_json(event) + b"\n\n")
        except ConnectionError:
            pass  # The client disconnected.
        finally:
            request.closed = True
            del self._output_queues[request]
        return response

    def _dispatch(self, outputs: StepOutputs) -> None:
        for request in outputs.keys() & self._output_queues.keys():
            self._output_queues[request].put_nowait(outputs[request])

    def _validate(self, prompt: list[int], max_tokens: int, biased: Iterable[int]) -> None:
        size, length = self._vocabulary.size, len(prompt) + max_tokens
        if not prompt or length > self._context:
            message = (
                f"The request needs {length:,} tokens; the context length is {self._context:,}."
            )
            hint = "Shorten the prompt, or lower max_tokens."
            raise ModelyardError(Code.CONTEXT_EXCEEDED, message, hint)
        if not all(0 <= id < size for id in (*prompt, *biased)):
            message = f"A token id is outside the vocabulary of {size:,} tokens."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Use this model's token ids.")
