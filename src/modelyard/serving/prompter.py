"""Turns messages or text into token ids, with the checkpoint's tokenizer and chat template."""

import copy
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, Self

from tokenizers import Tokenizer, pre_tokenizers

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.artifact import PROMPTING, TOKENIZER, Prompting
from modelyard.schemas.generation import NO_TEMPLATE_OPTIONS, Message, Prompt, TemplateOptions, Tool
from modelyard.schemas.spec import Generation
from modelyard.schemas.tasks import Task
from modelyard.serving.persona import PersonaFormat
from modelyard.serving.reasoning import find_reasoning_format
from modelyard.serving.template import ChatTemplate
from modelyard.serving.template_variables import require_known, resolve_variables
from modelyard.serving.tool_calls import find_tool_format
from modelyard.serving.tool_calls.base import ToolFormat
from modelyard.storage.artifacts import read_part

# Inserted into any control token that appears in a message, so that it is tokenized as plain text.
# The tokenizer splits at this character and drops it. Unicode reserves it for internal use.
_ESCAPE = "\ufdd0"
# Appended to a message that the reply continues, to find where the template has put its end.
_END_OF_PREFILL = "\ufdd1"
_MIN_BATCH_CALL_CHARACTERS = 500
# So many characters for each token of a limit are tokenized at once. More are sampled first.
CHARACTERS_TOKENIZED_WHOLE, _MIN_SAMPLED_TOKENS = 16, 512
_MAX_CHARACTERS_PER_TOKEN = 100


class Prompter:
    def __init__(self, tokenizer: Tokenizer, prompting: Prompting) -> None:
        self.end_tokens = frozenset(prompting.end_tokens)
        self.token_count: int = tokenizer.get_vocab_size()
        self.tokenizer, self._prompting = tokenizer, prompting
        steps = [pre_tokenizers.Split(_ESCAPE, "removed"), tokenizer.pre_tokenizer]
        tokenizer.pre_tokenizer = pre_tokenizers.Sequence([s for s in steps if s is not None])
        self._added = tokenizer.get_added_tokens_decoder()
        # Engines skip these tokens when they detokenize.
        self.special = {token.content: id for id, token in self._added.items() if token.special}
        self.special_by_id = {id: text for text, id in self.special.items()}
        self._control_in_replies = _any_of(self.special)
        # SentencePiece starts a reply with a space that is not part of it.
        word = tokenizer.token_to_id("▁a")
        self._is_sentencepiece = word is not None and tokenizer.decode([word]) == "a"
        self._configure(Generation(), max_input_tokens=0)

    @classmethod
    def of_artifact(cls, folder: Path) -> Self:
        prompting = Prompting.model_validate_json(read_part(folder, PROMPTING))
        return cls(Tokenizer.from_str(read_part(folder, TOKENIZER)), prompting)

    def configured(self, generation: Generation, max_input_tokens: int) -> Self:
        """Return a copy that shares the tokenizer and uses one release's prompt settings."""
        other = copy.copy(self)
        other._configure(generation, max_input_tokens)
        return other

    def for_request(self, options: TemplateOptions) -> Self:
        """Return a copy that renders with one request's options."""
        other = copy.copy(self)
        other._options = options
        return other

    def validate(self) -> None:
        """Raise unless the templates compile and read the release's variables. This blocks."""
        for source in {self.template, self._tool_template}:
            ChatTemplate(source, {}).validate()
        if self._variables:
            reasoning = find_reasoning_format(self.template)
            require_known(self._variables, self._variable_names(), reasoning, in_spec=True)

    def template_for(self, tools: Sequence[Tool]) -> str:
        """Return the template for a chat. As in transformers, one with tools prefers `tool_use`."""
        return self._tool_template if tools else self.template

    def _configure(self, generation: Generation, max_input_tokens: int) -> None:
        self._system_prompt = generation.system_prompt
        self._format: ChatTemplate | PersonaFormat | None = None
        self._variables, self._options = generation.chat_template_kwargs, NO_TEMPLATE_OPTIONS
        self.template = self._tool_template = ""
        if generation.persona:
            self._format = PersonaFormat(
                generation.persona, lambda m: self.head(m, max_input_tokens // 2)
            )
        elif source := generation.chat_template or self._prompting.chat_template:
            self._format = ChatTemplate(source, self._prompting.special_tokens)
            self.template = source
            self._tool_template = (
                generation.chat_template or self._prompting.tool_chat_template or source
            )
        self.task: Task = "chat" if self._format else "completion"
        self.adds_space = self._is_sentencepiece or bool(generation.persona)
        # Some templates mark turns with tokens that are not flagged as special. Assistant
        # messages may keep those, such as the markers around reasoning.
        added = (token.content for token in self._added.values())
        templates = self.template + self._tool_template
        structural = [text for text in added if text.strip() and text in templates]
        self._control = _any_of([*self.special, *structural])

    def render(
        self, messages: list[Message], tools: Sequence[Tool] = (), *, finished: bool = False
    ) -> str:
        """Apply the chat template. A `finished` chat, for scoring, has no generation prompt."""
        if not self._format:
            raise ModelyardError(
                Code.UNSUPPORTED,
                "This model has no chat template, so its task is completion.",
                "Call /v1/completions with a prompt, or release it with generation.chat_template.",
            )
        if self._system_prompt and all(message["role"] != "system" for message in messages):
            messages = [{"role": "system", "content": self._system_prompt}, *messages]
        escaped = [
            _escape(m, self._control_in_replies if m["role"] == "assistant" else self._control)
            for m in messages
        ]
        is_continued = self._options.continue_final_message
        opens_turn = self._options.add_generation_prompt and not is_continued
        if is_continued:
            escaped[-1] = _mark_prefill(escaped[-1])
        if isinstance(self._format, ChatTemplate):
            text = self._render_template(escaped, tools, opens_turn=opens_turn and not finished)
        else:
            self._resolve_variables("")  # A persona reads none, so this refuses any.
            text = self._format.render(escaped, add_generation_prompt=opens_turn)
        return _cut_after_prefill(text) if is_continued else text

    def stops(self, messages: list[Message]) -> list[str]:
        return self._format.stops(messages) if isinstance(self._format, PersonaFormat) else []

    def encode(self, prompt: Prompt, tools: Sequence[Tool] = ()) -> list[int]:
        """Return a prompt's token ids. Control tokens in a plain-text prompt are not escaped.

        A chat template adds its own BOS token. Any other prompt gets the tokenizer's.
        """
        text, add_special_tokens = self._as_text(prompt, tools)
        return self.tokenize(text, add_special_tokens=add_special_tokens)

    def encode_if_near(self, prompt: Prompt, tools: Sequence[Tool], limit: int) -> list[int] | None:
        """Work like `encode`, but return None for a prompt that is far over `limit` tokens."""
        text, add_special_tokens = self._as_text(prompt, tools)
        if len(text) > max_characters(limit) or any(
            len(self.tokenize(text[:size])) > 2 * limit for size in _sample_sizes(text, limit)
        ):
            return None
        return self.tokenize(text, add_special_tokens=add_special_tokens)

    def render_for_display(self, messages: list[Message], tools: Sequence[Tool] = ()) -> str:
        """Apply the chat template, and remove the characters that escape control tokens."""
        return self.render(messages, tools).replace(_ESCAPE, "")

    def tokenize(self, text: str, *, add_special_tokens: bool = False) -> list[int]:
        if len(text) < _MIN_BATCH_CALL_CHARACTERS:
            return list(self.tokenizer.encode(text, add_special_tokens=add_special_tokens).ids)
        # The batch call releases the GIL, at the cost of waking the tokenizer's thread pool.
        batch = self.tokenizer.encode_batch_fast([text], add_special_tokens=add_special_tokens)
        return list(batch[0].ids)

    def decode(self, ids: list[int]) -> str:
        return str(self.tokenizer.decode(ids, skip_special_tokens=False))

    def token_starts(self, text: str) -> list[int]:
        """Return the offset in `text` at which each token starts."""
        (encoding,) = self.tokenizer.encode_batch([text], add_special_tokens=False)
        return [start for start, _ in encoding.offsets]

    def head(self, text: str, tokens: int) -> str:
        """Return the part of `text` that its first `tokens` tokens cover."""
        for size in (*_sample_sizes(text, tokens), max_characters(tokens)):
            if len(starts := self.token_starts(text[:size])) > tokens:
                return text[: starts[tokens]]
        return text[: max_characters(tokens)]

    def rough_tail(self, text: str, tokens: int) -> str:
        """Return an end of `text` that is cheap to tokenize, and longer than `tokens`."""
        tails = (text[-size:] for size in _sample_sizes(text, tokens))
        enough = (tail for tail in tails if len(self.tokenize(tail)) > 2 * tokens)
        return next(enough, text[-max_characters(tokens) :])

    def _render_template(
        self, escaped: list[Message], tools: Sequence[Tool], *, opens_turn: bool
    ) -> str:
        source = self.template_for(tools)
        reasoning, format = find_reasoning_format(source), find_tool_format(source)
        messages = [_with_calls_in_content(_with_call_ids(m, format), source) for m in escaped]
        if reasoning:
            messages = list(map(reasoning.for_template, messages))
        if self._options.content_as_parts:
            messages = [m | {"content": [{"type": "text", "text": m["content"]}]} for m in messages]
        text = ChatTemplate(source, self._prompting.special_tokens).render(
            messages,
            _escape(list(tools), self._control) or None,
            add_generation_prompt=opens_turn,
            variables=_escape(self._resolve_variables(source), self._control),
        )
        skips_reasoning = self._options.skip_reasoning or self._options.reasoning_effort == "none"
        if reasoning and skips_reasoning and opens_turn:
            text += reasoning.answer_prefix(text)
        return text

    def _resolve_variables(self, source: str) -> dict[str, Any]:
        if not (self._variables or self._options.variables or self._options.reasoning_effort):
            return {}
        known, reasoning = self._variable_names(), find_reasoning_format(source)
        return resolve_variables(self._variables, self._options, known, reasoning)

    def _variable_names(self) -> set[str]:
        sources = filter(None, {self.template, self._tool_template})
        return {name for source in sources for name in ChatTemplate(source, {}).variable_names()}

    def _as_text(self, prompt: Prompt, tools: Sequence[Tool]) -> tuple[str, bool]:
        """Return the text to tokenize, and whether it needs the tokenizer's special tokens."""
        if isinstance(prompt, str):
            return prompt, True
        return self.render(prompt, tools), not self.template


def max_characters(tokens: int) -> int:
    """Return the length beyond which a text is taken to have over so many tokens."""
    return _MAX_CHARACTERS_PER_TOKEN * max(tokens, _MIN_SAMPLED_TOKENS)


def _sample_sizes(text: str, tokens: int) -> Iterator[int]:
    """Yield growing lengths, all shorter than `text`, in which to look for so many tokens."""
    size = CHARACTERS_TOKENIZED_WHOLE * max(tokens, _MIN_SAMPLED_TOKENS)
    while size < min(len(text), max_characters(tokens)):
        yield size
        size *= 2


def _mark_prefill(message: Message) -> Message:
    if message["role"] != "assistant" or message.get("tool_calls"):
        raise _cannot_continue("it is not an assistant message without tool calls")
    return message | {"content": f"{message['content']}{_END_OF_PREFILL} "}


def _cut_after_prefill(text: str) -> str:
    """As in transformers, a template that trims messages also trims the one that is continued."""
    prompt, mark, rest = text.rpartition(_END_OF_PREFILL)
    if not mark:
        raise _cannot_continue("the model's chat template leaves it out")
    return prompt if rest.startswith(" ") else prompt.rstrip()


def _cannot_continue(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_REQUEST,
        f"The final message cannot be continued, because {reason}.",
        "End the chat with the start of the reply, or leave out 'continue_final_message'.",
        param="continue_final_message",
    )


def _with_call_ids(message: Message, format: ToolFormat | None) -> Message:
    """Give a call, or its result, the kind of id that the template accepts."""
    if not (format and (map_id := format.map_call_id)):
        return message
    if calls := message.get("tool_calls"):
        message = message | {"tool_calls": [c | {"id": map_id(c.get("id", ""))} for c in calls]}
    if id := message.get("tool_call_id"):
        message = message | {"tool_call_id": map_id(id)}
    return message


def _with_calls_in_content(message: Message, template: str) -> Message:
    """Write a message's tool calls into its content, if the template would leave them out."""
    if not message.get("tool_calls") or "tool_calls" in template:
        return message
    if not ((format := find_tool_format(template)) and format.encode):
        return message
    calls = format.encode([call["function"] for call in message["tool_calls"]])
    return message | {"content": "\n".join(filter(None, (message["content"], calls)))}


def _escape(value: Any, control: re.Pattern[str]) -> Any:
    """Return `value` with the control tokens in all of its strings escaped."""
    if isinstance(value, dict):
        return {_escape(key, control): _escape(item, control) for key, item in value.items()}
    if isinstance(value, list):
        return [_escape(item, control) for item in value]
    found = isinstance(value, str)
    while found:  # repeat, because tokens can overlap
        value, count = control.subn(lambda token: token[0][0] + _ESCAPE + token[0][1:], value)
        found = count > 0
    return value


def _any_of(tokens: Iterable[str]) -> re.Pattern[str]:
    return re.compile("|".join(re.escape(token) for token in tokens if len(token) > 1) or "(?!)")
