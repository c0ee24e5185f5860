"""A generative release on one of our engines. The gateway and the checks both call it here."""

from collections.abc import Callable, Sequence
from contextlib import aclosing, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from os.path import commonprefix
from typing import Any, Self

from tokenizers import Tokenizer

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.lanes import run_in_lane
from modelyard.engines.registry import ENGINES
from modelyard.schemas.generation import (
    NO_TEMPLATE_OPTIONS,
    Chat,
    Delta,
    Options,
    Prepared,
    Prompt,
    TemplateOptions,
    Token,
    Tool,
    collect_replies,
)
from modelyard.schemas.spec import Generation
from modelyard.schemas.tasks import Task
from modelyard.serving import best_of
from modelyard.serving.optional_calls import call_or_constrained, strict_tools, with_strict_calls
from modelyard.serving.pool import ReplicaPool
from modelyard.serving.postprocessing import postprocess
from modelyard.serving.prompter import Prompter, max_characters
from modelyard.serving.reasoning import find_reasoning_format
from modelyard.serving.reasoning_budget import sample_within_budget
from modelyard.serving.structured_output import (
    engine_grammar,
    engine_schema,
    naming,
    parameters_of,
    tool_call_schema,
    validate_schemas,
)
from modelyard.serving.text_endpoint import Deltas, PreparedRequest, TextEndpoint, TextRequest
from modelyard.serving.tool_calls import detect_tool_format
from modelyard.serving.truncation import estimate_tokens, truncate_chat, truncate_ids

_MAX_SMALL_CHARACTERS, _CHARACTERS_PER_MESSAGE = 8_000, 30
_MAX_COUNTED_PAST_CONTEXT = 200_000
_SKIP_REASONING = TemplateOptions(skip_reasoning=True)


@dataclass(frozen=True)
class EngineEndpoint(TextEndpoint):
    prompter: Prompter
    pool: Callable[[], ReplicaPool]
    find_reward: best_of.FindReward | None = None

    @property
    def task(self) -> Task:
        return self.prompter.task

    @property
    def tokenizer(self) -> Tokenizer:
        return self.prompter.tokenizer

    def length_of(self, prompt: Prompt) -> int:
        return len(self.prompter.encode(prompt))

    def detokenize(self, ids: list[int]) -> str:
        return self.prompter.decode(ids)

    def is_special_token(self, id: int) -> bool:
        reasoning = find_reasoning_format(self.prompter.template)
        text = self.prompter.special_by_id.get(id)
        return text is not None and not (reasoning and text in reasoning.markers)

    async def render_prompt(self, prompt: Prepared) -> str:
        render = self.prompter.for_request(prompt.template).render_for_display
        lane = self.prompter.template
        return await run_in_lane(lane, render, prompt.messages or [], prompt.tools) + prompt.lead

    def with_settings(self, generation: Generation) -> Self:
        other = replace(self, generation=generation)
        return replace(other, prompter=self.prompter.configured(generation, other.max_input_tokens))

    async def prepare(self, prompt: Prompt | list[int], tools: Sequence[Tool] = ()) -> Prepared:
        return await self._prepare(prompt, tools, "", NO_TEMPLATE_OPTIONS)

    async def prepare_chat(self, chat: Chat, options: Options) -> tuple[Prepared, Options]:
        """Force a required tool call by opening it in the prompt and constraining the rest."""
        lead = ""
        if chat.must_call:
            if chat.template.continue_final_message:
                message = "A reply that continues the final message cannot be a required tool call."
                hint = "Leave out 'tool_choice', or the final message."
                raise ModelyardError(Code.INVALID_REQUEST, message, hint, param="tool_choice")
            format = detect_tool_format(self.prompter.template_for(chat.tools))
            with naming("tools"):
                schema = await tool_call_schema(format, chat.must_call)
            options = replace(options, schema=schema, grammar=None, constraint_field="tools")
            lead = format.forced_prefix
        else:
            options = await self.prepare_options(options)
            if strict := strict_tools(chat.tools):
                with naming("tools"):
                    await validate_schemas(map(parameters_of, strict.values()))
        template = chat.template
        if options.is_constrained:  # The constraint applies from the first token.
            if template.reasoning_effort not in (None, "none"):
                raise ModelyardError(
                    Code.UNSUPPORTED,
                    "A reply that is constrained to a format or a tool call cannot reason first.",
                    "Leave out 'reasoning_effort', or the constraint and 'tool_choice'.",
                    param="reasoning_effort",
                )
            template = replace(template, skip_reasoning=True)
        prepared = await self._prepare(chat.messages, chat.tools, lead, template)
        must_call, parallel = bool(chat.must_call), chat.parallel_calls
        return replace(prepared, must_call=must_call, parallel_calls=parallel), options

    async def prepare_options(self, options: Options) -> Options:
        with naming(options.constraint_field):
            if options.grammar:
                syntax = ENGINES[self.launch.engine].grammar_syntax
                return replace(options, grammar=await engine_grammar(options.grammar, syntax))
            if options.schema is not None:
                return replace(options, schema=await engine_schema(options.schema))
        return options

    async def prompt_ids(self, request: TextRequest) -> list[int]:
        context = self.launch.context + _MAX_COUNTED_PAST_CONTEXT
        unlimited = replace(
            self,
            launch=self.launch.model_copy(update={"context": context}),
            generation=self.generation.model_copy(
                update={"truncate": False, "max_input_tokens": None}
            ),
        )
        try:
            prepared = await unlimited.prepare_request(request)
        except ModelyardError as error:
            if error.is_a(Code.CONTEXT_EXCEEDED):
                raise self._too_long("too many tokens to count") from None
            raise
        return [id for prompt in prepared.prompts for id in prompt.ids]

    def stream(self, prompt: Prepared, options: Options) -> Deltas:
        generate = self._sample_best_of if self.generation.best_of > 1 else self._generate
        return generate(prompt, options)

    async def score_and_stream(self, prompt: Prepared, options: Options) -> Deltas:
        ids = prompt.ids
        scored = await self.pool().score(ids, 1, options.logprobs or 0) if len(ids) > 1 else []
        # The first token has no logprob. Engines leave out the text of special tokens.
        tokens = [
            token if token.piece else replace(token, piece=self.detokenize([token.id]).encode())
            for token in (Token(ids[0]), *scored)
        ]
        only_scores = options.sampling.max_tokens == 0
        for index in range(options.n):
            yield Delta(index, tokens=list(tokens), finish="length" if only_scores else None)
        if not only_scores:
            # Clients find the prompt's end by counting back, so no sampled token may be left out.
            options = replace(options, every_token=not options.streamed)
            async with aclosing(self.stream(prompt, options)) as deltas:
                async for delta in deltas:
                    yield delta

    async def log_likelihoods(
        self, prompt: Prompt, continuations: Sequence[str], lead: str = ""
    ) -> list[float]:
        """Score every continuation from the same position, even if one merges with the prompt."""
        if isinstance(prompt, str):
            prepared = [await self.prepare(prompt + lead + each) for each in ("", *continuations)]
        else:
            prepared = [
                await self._prepare(prompt, (), lead + each, _SKIP_REASONING)
                for each in ("", *continuations)
            ]
        if any(each.cut_tokens for each in prepared):
            raise self._too_long("too many tokens to be scored whole")
        first = len(commonprefix([each.ids for each in prepared]))  # noqa: RUF071
        totals = []
        for ids in (each.ids for each in prepared[1:]):
            tokens = (
                await self.pool().score(ids, min(max(first, 1), len(ids) - 1)) if ids[1:] else []
            )
            totals.append(sum(token.logprob or 0 for token in tokens))
        return totals

    def engine_request(self, prepared: PreparedRequest) -> tuple[list[int], Options]:
        (prompt,) = prepared.prompts
        assert self.generation.best_of == 1 and prepared.options.n <= self.launch.slots
        return prompt.ids, self._engine_options(prompt, prepared.options)

    def replay(self, prepared: PreparedRequest, engine_output: Deltas) -> Deltas:
        _, options = self.engine_request(prepared)
        deltas = postprocess(engine_output, self.prompter, prepared.prompts[0], options)
        return prepared.merge([deltas])

    async def _sample_best_of(self, prompt: Prepared, options: Options) -> Deltas:
        name, count = self.generation.reward, max(self.generation.best_of, options.n)
        assert name and self.find_reward
        with best_of.reward_errors(name):
            reward = await self.find_reward(name)  # first, so that no sampling is wasted
        candidates = await collect_replies(
            self._generate(prompt, replace(options, n=count, streamed=False))
        )
        chat = prompt.messages or [{"role": "user", "content": self.detokenize(prompt.ids)}]
        with best_of.reward_errors(name):
            best = await best_of.select_best(reward, chat, candidates, options.n)
        for reply in best:
            yield reply

    def _generate(self, prompt: Prepared, options: Options) -> Deltas:
        """Sample replies. Where a call is optional, its schema and the constraint still hold."""
        if prompt.must_call or not prompt.tools:
            return self._sample(prompt, options)
        if options.is_constrained:
            deltas = call_or_constrained(partial(self._sample, prompt), options, self.generation)
        else:
            deltas = self._sample(prompt, options)
        if strict := strict_tools(prompt.tools):
            return with_strict_calls(deltas, strict, partial(self._force_call, prompt, options))
        return deltas

    async def _force_call(self, prompt: Prepared, options: Options, tool: Tool) -> Delta:
        """Generate a call to `tool`, in place of the assistant's whole turn."""
        assert prompt.messages
        template, messages = prompt.template, prompt.messages
        turns = messages[:-1] if template.continue_final_message else messages
        chat = Chat(turns, prompt.tools, [tool], TemplateOptions(template.variables))
        forced, options = await self.prepare_chat(chat, replace(options, n=1))
        (reply,) = await collect_replies(self._sample(forced, options))
        return reply

    async def _sample(self, prompt: Prepared, options: Options) -> Deltas:
        # Each engine call prefills once, and decodes as many replies as there are slots.
        budget = prompt.template.reasoning_budget
        for first in range(0, options.n, 1 if budget else self.launch.slots):
            call = self._engine_options(prompt, options, first)
            deltas = self._call_within(budget, prompt, call) if budget else self._call(prompt, call)
            named = naming(options.constraint_field, Code.UNSUPPORTED)
            with named if options.is_constrained else nullcontext():
                async with aclosing(deltas):
                    async for delta in deltas:
                        delta.index += first
                        yield delta

    def _call(self, prompt: Prepared, call: Options) -> Deltas:
        return postprocess(self.pool().generate(prompt.ids, call), self.prompter, prompt, call)

    def _call_within(self, budget: int, prompt: Prepared, call: Options) -> Deltas:
        """Generate one reply whose reasoning is limited. It must stream, to be stopped in time."""

        def sample(prompt: Prepared, max_tokens: int) -> Deltas:
            sampling = call.sampling.model_copy(update={"max_tokens": max_tokens})
            return self._call(prompt, replace(call, n=1, sampling=sampling, streamed=True))

        assert call.sampling.max_tokens
        return sample_within_budget(sample, self.prompter, prompt, budget, call.sampling.max_tokens)

    def _engine_options(self, prompt: Prepared, options: Options, first: int = 0) -> Options:
        """Resolve the options of the engine call that generates the replies from `first` on."""
        sampling = options.sampling.over(self.generation)
        available = self.launch.context - len(prompt.ids)
        sampling.max_tokens = min(sampling.max_tokens or available, available)
        if sampling.seed is not None:
            sampling.seed += first
        n = min(self.launch.slots, options.n - first)
        if options.schema is not None:  # only the schema decides where the reply ends
            return replace(options, n=n, sampling=sampling, ignore_eos=False)
        if options.grammar:  # The release's stop strings could cut a valid reply short.
            stops = options.sampling.stop or []
            return replace(options, n=n, sampling=sampling, ignore_eos=False, stops=stops)
        stops = list(options.stops or sampling.stop or ())
        if prompt.messages and not options.ignore_eos:
            stops += self.prompter.stops(prompt.messages)
        return replace(options, n=n, sampling=sampling, stops=stops or ())

    async def _prepare(
        self, prompt: Any, tools: Sequence[Tool], lead: str, template: TemplateOptions
    ) -> Prepared:
        """Tokenize the prompt. If it is too long, truncate or reject it as the release says."""
        length = _size_of(prompt)
        if length > max_characters(self.launch.context) and not self.generation.truncate:
            raise self._too_long(f"about {length:,} characters")
        lane = self.prompter.template
        is_small = length + len(f"{tools}{template.variables}") <= _MAX_SMALL_CHARACTERS
        return await run_in_lane(
            lane, self._tokenize, prompt, tools, lead, template, is_small=is_small
        )

    def _tokenize(
        self, prompt: Any, tools: Sequence[Tool], lead: str, template: TemplateOptions
    ) -> Prepared:
        prompter = self.prompter.for_request(template)
        lead_ids = prompter.tokenize(lead) if lead else []
        limit = self.max_input_tokens - len(lead_ids)
        if tools:
            detect_tool_format(prompter.template_for(tools))  # reject it before any work
        messages = kept = prompt if _is_chat(prompt) else None
        all_ids = ids = _encode_if_near(prompter, prompt, tools, limit)
        if self.generation.truncate and (ids is None or len(ids) > limit):
            if messages:
                kept = truncate_chat(prompter, messages, tools, limit)
                ids = prompter.encode_if_near(kept, tools, limit)
            else:
                ids = ids or prompter.encode(prompter.rough_tail(prompt, limit))
                ids = truncate_ids(prompter, ids, limit) if len(ids) > limit else ids
        if ids is None or len(ids) > limit:
            raise self._too_long(f"{len(ids):,} tokens" if ids else "far too many tokens")
        if not ids:
            raise ModelyardError(Code.INVALID_REQUEST, "The prompt is empty.", "Send some text.")
        total = (
            len(all_ids) if all_ids else max(estimate_tokens(prompter, prompt, limit), limit + 1)
        )
        dropped = len(messages or ()) - len(kept or ()), total - len(ids)
        return Prepared(ids + lead_ids, kept, tools, *dropped, lead, template=template)

    def _too_long(self, length: str) -> ModelyardError:
        if self.max_input_tokens == self.generation.max_input_tokens:
            limit = f"max_input_tokens is {self.max_input_tokens:,}"
        else:
            limit = f"the context holds {self.launch.context:,} tokens, including the reply"
        return ModelyardError(
            Code.CONTEXT_EXCEEDED,
            f"The prompt has {length}, and {limit}.",
            "Shorten it, or release the model with a larger limit or generation.truncate.",
        )


def _encode_if_near(
    prompter: Prompter, prompt: Any, tools: Sequence[Tool], limit: int
) -> list[int] | None:
    if isinstance(prompt, list) and not _is_chat(prompt):
        return prompt  # token ids
    # System messages are left out, because a persona shortens its own.
    turns = [m for m in prompt if m["role"] != "system"] if _is_chat(prompt) else []
    if _size_of(turns) > max_characters(limit):
        return None
    return prompter.encode_if_near(prompt, tools, limit)


def _size_of(prompt: Any) -> int:
    """Return the length of a text or of token ids, or about the characters in a chat."""
    if _is_chat(prompt):
        return sum(len(message["content"]) + _CHARACTERS_PER_MESSAGE for message in prompt)
    return len(prompt)


def _is_chat(prompt: Any) -> bool:
    return bool(prompt) and isinstance(prompt[0], dict)
