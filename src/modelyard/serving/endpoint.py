"""A release, ready to be asked. The gateway and the checks both go through here."""

import asyncio
from collections.abc import AsyncGenerator, Callable
from contextlib import aclosing
from dataclasses import dataclass, replace

from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.generation import Completion, Delta, Options, Prompt, Task
from modelyard.domain.launch import Launch
from modelyard.domain.spec import Generation
from modelyard.serving.pool import Pool
from modelyard.serving.prompter import Prompter
from modelyard.serving.reply import ReplyEditor

_INLINE_CHARACTERS = 8_000  # more than this is tokenized off the event loop
_HOPELESS_CHARACTERS_PER_TOKEN = 100


@dataclass(frozen=True)
class Endpoint:
    task: Task
    launch: Launch
    generation: Generation
    prompter: Prompter
    pool: Callable[[], Pool]

    @property
    def max_input_tokens(self) -> int:
        return min(self.launch.context - 1, self.generation.max_input_tokens or self.launch.context)

    def without_settings(self) -> "Endpoint":
        return replace(self, generation=Generation())

    async def encode(self, prompt: Prompt | list[int]) -> list[int]:
        """The prompt's ids, if they fit."""
        if isinstance(prompt, list) and prompt and isinstance(prompt[0], int):
            ids: list[int] = prompt  # type: ignore[assignment]
        else:
            ids = await self._encode_text(prompt)  # type: ignore[arg-type]
        if not ids:
            raise ModelyardError(Code.INVALID_REQUEST, "The prompt is empty.", "Send some text.")
        if len(ids) > self.max_input_tokens:
            raise self._too_long(f"{len(ids):,} tokens")
        return ids

    async def complete(self, prompt: Prompt | list[int], options: Options) -> Completion:
        ids = await self.encode(prompt)
        replies = [Delta(index) for index in range(options.n)]
        async with aclosing(self.stream(ids, options, chat=is_chat(prompt))) as deltas:
            async for delta in deltas:
                replies[delta.index].extend(delta)
        return Completion(ids, replies)

    async def stream(
        self, prompt: list[int], options: Options, *, chat: bool
    ) -> AsyncGenerator[Delta, None]:
        sampling = options.sampling.over(self.generation)
        room = self.launch.context - len(prompt)
        sampling.max_tokens = min(sampling.max_tokens or room, room)
        # The prompt is read once for as many replies as there are slots.
        for first in range(0, options.n, self.launch.slots):
            seed = None if sampling.seed is None else sampling.seed + first
            wave = replace(
                options,
                n=min(self.launch.slots, options.n - first),
                sampling=sampling.model_copy(update={"seed": seed}),
            )
            async with aclosing(self._edited(prompt, wave, chat)) as deltas:
                async for delta in deltas:
                    delta.index += first
                    yield delta

    async def _edited(
        self, prompt: list[int], options: Options, chat: bool
    ) -> AsyncGenerator[Delta, None]:
        ends = () if options.ignore_eos else self.prompter.end_tokens
        stops, strip_space = options.sampling.stop or (), chat and self.prompter.adds_space
        editors = [ReplyEditor(stops, ends, strip_space) for _ in range(options.n)]
        async with aclosing(self._generated(prompt, options)) as deltas:
            async for delta in deltas:
                if not editors[delta.index].finished:
                    yield editors[delta.index].edit(delta)
                if all(editor.finished for editor in editors):
                    return

    async def _generated(self, prompt: list[int], options: Options) -> AsyncGenerator[Delta, None]:
        """A request whose replica dies before its first token is given one more try."""
        for may_retry in (True, False):
            try:
                async with (
                    self.pool().replica(options.n) as replica,
                    aclosing(replica.generate(prompt, options)) as deltas,
                ):
                    async for delta in deltas:
                        may_retry = False
                        yield delta
                return
            except ModelyardError as error:
                if not (may_retry and error.is_a(Code.ENGINE_FAILED)):
                    raise

    async def _encode_text(self, prompt: Prompt) -> list[int]:
        length = (
            len(prompt) if isinstance(prompt, str) else sum(len(m["content"]) + 50 for m in prompt)
        )
        if length > _HOPELESS_CHARACTERS_PER_TOKEN * self.launch.context:
            raise self._too_long(f"about {length:,} characters")
        if length > _INLINE_CHARACTERS:
            return await asyncio.to_thread(self.prompter.encode, prompt)
        return self.prompter.encode(prompt)

    def _too_long(self, length: str) -> ModelyardError:
        if self.max_input_tokens == self.generation.max_input_tokens:
            limit = f"max_input_tokens is {self.max_input_tokens:,}"
        else:
            limit = f"the context holds {self.launch.context:,} tokens, reply included"
        return ModelyardError(
            Code.CONTEXT_EXCEEDED,
            f"The prompt has {length}, and {limit}.",
            "Shorten it, or release the model with a larger limit.",
        )


def is_chat(prompt: Prompt | list[int]) -> bool:
    return isinstance(prompt, list) and bool(prompt) and isinstance(prompt[0], dict)
