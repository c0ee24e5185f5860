"""The interface of a text generation model: one of our releases, or an external endpoint.

A request takes three steps. `prepare_request` tokenizes and validates it, `execute` generates
neutral deltas, and the `Renderer` of an API dialect turns those into a response.
"""

from abc import ABC, abstractmethod
from collections.abc import AsyncGenerator, Sequence
from contextlib import aclosing
from dataclasses import dataclass, replace
from typing import Self

from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import (
    Chat,
    Completion,
    Delta,
    Options,
    Prepared,
    Prompt,
    Sampling,
    Tool,
    collect_replies,
)
from modelyard.schemas.launch import Launch
from modelyard.schemas.spec import Generation
from modelyard.schemas.tasks import Task

Deltas = AsyncGenerator[Delta, None]


@dataclass(slots=True)
class TextRequest:
    """A generation request, independent of the API dialect that it arrived in."""

    input: Chat | list[str | list[int]]  # a chat, or raw prompts that each get `options.n` replies
    options: Options
    echo: bool = False  # Start each reply with its raw prompt, scored if logprobs are requested.


@dataclass(slots=True)
class PreparedRequest:
    """A validated request whose prompts fit the model."""

    prompts: list[Prepared]
    options: Options
    echoes: Sequence[str] = ()  # for each prompt, the text that its replies start with

    @property
    def scores_prompts(self) -> bool:
        return bool(self.echoes) and self.options.logprobs is not None

    def merge(self, streams: list[Deltas]) -> Deltas:
        """Join one stream per prompt, numbering replies across prompts and adding the echoes."""
        return streams[0] if len(streams) == 1 and not self.echoes else self._chain(streams)

    async def _chain(self, streams: list[Deltas]) -> Deltas:
        n = self.options.n
        for number, stream in enumerate(streams):
            pending_echoes = dict.fromkeys(range(n), self.echoes[number]) if self.echoes else {}
            async with aclosing(stream):
                async for delta in stream:
                    delta.text = pending_echoes.pop(delta.index, "") + delta.text
                    delta.index += number * n
                    yield delta


@dataclass(frozen=True)
class TextEndpoint(ABC):
    launch: Launch
    generation: Generation

    @property
    @abstractmethod
    def task(self) -> Task:
        """Either "chat" or "completion"."""

    @abstractmethod
    def length_of(self, prompt: Prompt) -> int:
        """Return the prompt's length in tokens, or else an estimate. Call it from a thread."""

    @abstractmethod
    async def prepare(self, prompt: Prompt | list[int], tools: Sequence[Tool] = ()) -> Prepared:
        """Prepare one prompt without calling the model, or raise a ModelyardError."""

    @abstractmethod
    async def prepare_chat(self, chat: Chat, options: Options) -> tuple[Prepared, Options]:
        """Prepare a chat, and return it with the options that enforce its output constraints."""

    @abstractmethod
    async def prepare_options(self, options: Options) -> Options:
        """Validate the options of raw prompts, and return those that enforce their constraint."""

    @abstractmethod
    def stream(self, prompt: Prepared, options: Options) -> Deltas:
        """Generate `options.n` replies, as deltas that may be interleaved.

        Nothing runs until the first delta is awaited. The caller must close the generator,
        which cancels the generation.
        """

    @abstractmethod
    async def log_likelihoods(
        self, prompt: Prompt, continuations: Sequence[str], lead: str = ""
    ) -> list[float]:
        """Return the summed logprob of each continuation, after the prompt and then `lead`.

        Text is used as written, and messages are rendered. Raise `unsupported` if the model
        cannot score given text.
        """

    async def prepare_request(self, request: TextRequest) -> PreparedRequest:
        """Prepare every prompt of a request, without calling the model."""
        if isinstance(request.input, Chat):
            prompt, options = await self.prepare_chat(request.input, request.options)
            return PreparedRequest([prompt], options)
        prompts = [await self.prepare(prompt) for prompt in request.input]
        echoed = request.input if request.echo else ()
        echoes = [raw if isinstance(raw, str) else self.detokenize(raw) for raw in echoed]
        prepared = PreparedRequest(prompts, await self.prepare_options(request.options), echoes)
        if prepared.scores_prompts and not all(prompt.ids for prompt in prompts):
            raise _no_tokenizer()
        return prepared

    def execute(self, prepared: PreparedRequest) -> Deltas:
        """Generate the replies to each prompt in turn, under the same contract as `stream`."""
        stream = self.score_and_stream if prepared.scores_prompts else self.stream
        return prepared.merge([stream(each, prepared.options) for each in prepared.prompts])

    async def complete(self, prompt: Prompt | list[int], options: Options) -> Completion:
        """Prepare one prompt and return its whole replies."""
        prepared = await self.prepare(prompt)
        deltas = self.stream(prepared, replace(options, streamed=False))
        return Completion(prepared.ids, await collect_replies(deltas))

    # The next members work on token ids. By default they raise `unsupported`.

    @property
    def tokenizer(self) -> Tokenizer:
        raise _no_tokenizer()

    def detokenize(self, ids: list[int]) -> str:
        raise _no_tokenizer()

    async def prompt_ids(self, request: TextRequest) -> list[int]:
        """Return the ids of the request's prompts, without truncating them to fit the model."""
        raise _no_tokenizer()

    def score_and_stream(self, prompt: Prepared, options: Options) -> Deltas:
        """Work like `stream`, but start each reply with the prompt's tokens and their logprobs."""
        raise _no_tokenizer()

    async def render_prompt(self, prompt: Prepared) -> str:
        """Return the exact text that the model is given for a prepared chat."""
        raise _no_tokenizer()

    def engine_request(self, prepared: PreparedRequest) -> tuple[list[int], Options]:
        """Return the token ids and options that `execute` would send to the engine.

        The request must need only one engine call: one prompt, no best-of-N, no reasoning budget,
        and no more replies than the release has slots.
        """
        raise _no_tokenizer()

    def replay(self, prepared: PreparedRequest, engine_output: Deltas) -> Deltas:
        """Return what `execute` would, given an engine's output for `engine_request`."""
        raise _no_tokenizer()

    def is_special_token(self, id: int) -> bool:
        """Return whether the token is a control token that has no place inside a reply."""
        return False

    def with_settings(self, generation: Generation) -> Self:
        """Return an endpoint for the same model with other generation settings."""
        return replace(self, generation=generation)

    @property
    def max_input_tokens(self) -> int:
        """The prompt limit. With truncation, a quarter of the context is left for the reply."""
        context = self.launch.context
        default = context - context // 4 if self.generation.truncate else context
        return min(context - 1, self.generation.max_input_tokens or default)

    def own_options(self, max_tokens: int | None, seed: int | None = None) -> Options:
        """Return options that use the release's settings. `max_tokens` can only lower its limit."""
        limits = [limit for limit in (max_tokens, self.generation.max_tokens) if limit]
        return Options(Sampling(max_tokens=min(limits, default=None), seed=seed))


def _no_tokenizer() -> ModelyardError:
    message = "An external endpoint renders and tokenizes its own prompts."
    return ModelyardError(Code.UNSUPPORTED, message, "Call it directly.")
