"""Answers one request of a batch, with the same prepare, execute and render steps as the gateway.

For a worker, the execute step happens elsewhere: `plan` prepares what the worker's engine must
run, and `replay` renders what that engine returned.
"""

import codecs
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, Self

from pydantic_core import to_json

from modelyard.batches.units import Answer
from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.vocabulary import Vocabulary
from modelyard.pipeline.services import Services
from modelyard.schemas.generation import Chat, Delta, Options, Token, collect_replies
from modelyard.schemas.keys import INTERNAL_CALLER
from modelyard.schemas.workers import ItemResult, WorkItem
from modelyard.serving.encoder import BaseEncoderEndpoint, PreparedRows, Results, decode_outputs
from modelyard.serving.optional_calls import strict_tools
from modelyard.serving.protocol.base import TextApiRequest
from modelyard.serving.protocol.encoding import EncoderRequest
from modelyard.serving.protocol.registry import REQUESTS
from modelyard.serving.reply_ids import new_reply_id
from modelyard.serving.router import Route
from modelyard.serving.text_endpoint import Deltas, PreparedRequest, TextEndpoint

vocabulary_at = lru_cache(maxsize=4)(Vocabulary)

_TEXTS_PER_REPLY = 16  # When a unit is sized, this many encoder texts count as one reply.


@dataclass(frozen=True)
class Answerer:
    """Answers the requests that a batch sends to one release, at one path."""

    route: Route
    endpoint: TextEndpoint | BaseEncoderEndpoint
    path: str

    @classmethod
    async def open(cls, services: Services, release: str, path: str) -> Self:
        router = services.router
        route = await router.route(release, INTERNAL_CALLER)
        if issubclass(kind := REQUESTS[path], EncoderRequest):
            return cls(route, await router.endpoint(route, BaseEncoderEndpoint, kind.task), path)
        return cls(route, await router.endpoint(route, TextEndpoint), path)

    async def answer(self, line: int, body: str) -> Answer:
        """Run the request on this server's replicas. Raise a ModelyardError if it fails."""
        return await (await self._prepare(line, body)).execute()

    async def plan(self, line: int, body: str) -> WorkItem | Answer:
        """Return what a worker's engine must run, or the answer if no engine is needed."""
        try:
            line_request = await self._prepare(line, body)
            return line_request.work_item() or await line_request.execute()
        except ModelyardError as error:
            return error_answer(line, error, self.path)

    async def replay(self, body: str, done: ItemResult, vocabulary: Vocabulary | None) -> Answer:
        """Render a worker's output. Only a generative release needs `vocabulary`."""
        return await (await self._prepare(done.line, body)).replay(done, vocabulary)

    async def _prepare(self, line: int, body: str) -> "_TextLine | _EncoderLine":
        request, endpoint = REQUESTS[self.path].parse(body.encode()), self.endpoint
        if isinstance(request, EncoderRequest):
            assert isinstance(endpoint, BaseEncoderEndpoint)
            return _EncoderLine(line, request, endpoint, await request.prepare(endpoint))
        assert isinstance(request, TextApiRequest) and isinstance(endpoint, TextEndpoint)
        if (neutral := request.to_neutral()).options.streamed:
            message = "'stream' is not supported in a batch."
            raise ModelyardError(Code.UNSUPPORTED, message, "Leave it out.")
        reply_id = new_reply_id(self.route.id, self.route.created_at)
        return _TextLine(line, request, endpoint, await endpoint.prepare_request(neutral), reply_id)


@dataclass(frozen=True)
class _TextLine:
    """A prepared generation request."""

    line: int
    request: TextApiRequest
    endpoint: TextEndpoint
    prepared: PreparedRequest
    reply_id: str

    def work_item(self) -> WorkItem:
        prompt, options = self.endpoint.engine_request(self.prepared)
        return WorkItem(line=self.line, prompt=prompt, options=options)

    async def execute(self) -> Answer:
        return await self._render(self.endpoint.execute(self.prepared))

    async def replay(self, done: ItemResult, vocabulary: Vocabulary | None) -> Answer:
        assert vocabulary
        _, options = self.endpoint.engine_request(self.prepared)
        output = _engine_output(done, options, vocabulary)
        return await self._render(self.endpoint.replay(self.prepared, output))

    async def _render(self, deltas: Deltas) -> Answer:
        renderer = self.request.renderer(self.reply_id, self.prepared)
        for reply in (replies := await collect_replies(deltas)):
            renderer.count(reply)
        body = _serialize(renderer.whole(replies))
        return Answer(self.line, 200, body, renderer.prompt_tokens, renderer.completion_tokens)


@dataclass(frozen=True)
class _EncoderLine:
    """A prepared encoder request."""

    line: int
    request: EncoderRequest
    endpoint: BaseEncoderEndpoint
    prepared: PreparedRows[Any]

    def work_item(self) -> WorkItem | None:
        return WorkItem(line=self.line, rows=self.prepared.rows) if self.prepared.rows else None

    async def execute(self) -> Answer:
        return self._render(await self.endpoint.execute(self.prepared))

    async def replay(self, done: ItemResult, vocabulary: Vocabulary | None) -> Answer:
        return self._render(await self.prepared.postprocess(decode_outputs(done.outputs)))

    def _render(self, results: Results[Any]) -> Answer:
        body = _serialize(self.request.render(results, self.endpoint.encoding))
        return Answer(self.line, 200, body, results.tokens, 0)


def count_worker_replies(path: str, body: str, route: Route) -> int:
    """Return how many replies the request is worth on a worker, or 0 if it must run here.

    A worker gets only requests whose whole reply can be audited against the reference model.
    """
    try:
        request = REQUESTS[path].parse(body.encode())
        if isinstance(request, EncoderRequest):
            return 1 + len(request.texts) // _TEXTS_PER_REPLY
        assert isinstance(request, TextApiRequest)
        neutral = request.to_neutral()
    except ModelyardError:
        return 0
    input, options = neutral.input, neutral.options
    is_plain = (
        not (input.must_call or input.template.reasoning_budget or strict_tools(input.tools))
        if isinstance(input, Chat)
        else len(input) == 1 and isinstance(input[0], str)
    )
    is_one_call = options.n <= route.launch.slots and route.spec.generation.best_of == 1
    is_auditable = is_plain and not options.is_constrained and options.logprobs is None
    return options.n if is_one_call and is_auditable else 0


def error_answer(line: int, error: ModelyardError, path: str) -> Answer:
    """Return the answer to a failed request, in the error shape of the route at `path`."""
    body = REQUESTS[path].render_error(error)
    return Answer(line, error.http_status, _serialize(body))


def detokenize(ids: Sequence[int], vocabulary: Vocabulary) -> Iterator[str]:
    """Detokenize incrementally, yielding the text that each token adds to a reply."""
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    for id in ids:
        yield "" if id in vocabulary.end_tokens else decoder.decode(vocabulary.piece(id))


async def _engine_output(done: ItemResult, options: Options, vocabulary: Vocabulary) -> Deltas:
    """Yield the deltas that an engine would have streamed for the token ids a worker reported."""
    for index, reply in enumerate(done.replies):
        for id, text in zip(reply.ids, detokenize(reply.ids, vocabulary), strict=True):
            yield Delta(index, text, [Token(id)], 1)
        reached_limit = len(reply.ids) == options.sampling.max_tokens
        yield Delta(index, finish="length" if reached_limit else "stop")


def _serialize(body: Any) -> str:
    return to_json(body, ensure_ascii=True).decode()
