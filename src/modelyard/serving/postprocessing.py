"""Post-processing of an engine's output: stop conditions, reasoning and tool calls.

It happens here, as the output streams, so that every engine behaves the same.
"""

from collections.abc import Collection, Sequence
from contextlib import aclosing

from modelyard.schemas.generation import Delta, Options, Prepared
from modelyard.serving.output_parser import OutputParser, partial_match_start
from modelyard.serving.prompter import Prompter
from modelyard.serving.reasoning import find_reasoning_format
from modelyard.serving.reasoning.counting import ReasoningCounter
from modelyard.serving.text_endpoint import Deltas
from modelyard.serving.tool_calls import detect_tool_format
from modelyard.serving.tool_calls.base import Schemas, ToolFormat

_PROMPT_TAIL_TOKENS = 32  # enough to see whether the template has opened the reasoning


async def postprocess(
    output: Deltas, prompter: Prompter, prompt: Prepared, options: Options
) -> Deltas:
    """Apply stop conditions and parsers to one engine call's output, and close it when done."""
    stops = options.stops if options.schema is None else ()
    end_tokens = () if options.ignore_eos else prompter.end_tokens
    is_verbatim = options.grammar or prefill_of(prompt)
    strip_space = bool(prompt.messages) and prompter.adds_space and not is_verbatim
    checkers = [StopChecker(stops, end_tokens, strip_space) for _ in range(options.n)]
    parsing = _Parsing(prompter, prompt, options)
    parsers = [parsing.new_parsers() for _ in range(options.n)]
    counters = [parsing.new_counter(end_tokens) for _ in range(options.n)]
    restorer = MarkerRestorer(parsing.markers, prompter)
    async with aclosing(output):
        async for delta in output:
            if not checkers[delta.index].finished:
                restorer.parse(delta)
                if counter := counters[delta.index]:
                    counter.parse(delta)
                checkers[delta.index].apply(delta)
                for parser in parsers[delta.index]:
                    parser.parse(delta)
                yield delta
            if all(checker.finished for checker in checkers):
                return


def prompt_tail(prompter: Prompter, prompt: Prepared) -> str:
    return prompter.decode(prompt.ids[-_PROMPT_TAIL_TOKENS:])


def prefill_of(prompt: Prepared) -> str:
    """Return the content that the reply continues, if there is any."""
    is_continued = prompt.template.continue_final_message
    return prompt.messages[-1]["content"] if is_continued and prompt.messages else ""


class StopChecker:
    """Ends one reply at an end token or a stop string, and removes either from its text."""

    def __init__(
        self, stops: Sequence[str], end_tokens: Collection[int], strip_space: bool
    ) -> None:
        self.finished = False
        self._stops, self._end_tokens, self._strip_space = stops, end_tokens, strip_space
        self._buffer = ""  # text that may turn out to be the start of a stop string

    def apply(self, delta: Delta) -> Delta:
        """Edit the delta in place, and return it."""
        ends = [index for index, token in enumerate(delta.tokens) if token.id in self._end_tokens]
        if ends:
            delta.count -= len(delta.tokens) - ends[0] - 1
            delta.tokens, delta.finish = delta.tokens[: ends[0] + 1], "stop"
            delta.text = delta.text if ends[0] else ""
        if self._strip_space and delta.text:
            delta.text, self._strip_space = delta.text.removeprefix(" "), False
        if self._stops:
            self._apply_stop_strings(delta)
        self.finished = delta.finish is not None
        return delta

    def _apply_stop_strings(self, delta: Delta) -> None:
        text = self._buffer + delta.text
        if matches := [(index, stop) for stop in self._stops if (index := text.find(stop)) >= 0]:
            start, delta.stop_string = min(matches)
            delta.text, delta.finish = text[:start], "stop"
            return
        safe = len(text) if delta.finish else partial_match_start(text, self._stops)
        delta.text, self._buffer = text[:safe], text[safe:]


class _Parsing:
    """The formats that the replies to one prompt are in. A constrained reply has no reasoning."""

    def __init__(self, prompter: Prompter, prompt: Prepared, options: Options) -> None:
        self._prompter, self._prompt = prompter, prompt
        template = prompter.template_for(prompt.tools)
        may_reason = prompt.messages and not options.is_constrained
        self._reasoning = find_reasoning_format(template) if may_reason else None
        may_call = prompt.must_call or (prompt.tools and not options.is_constrained)
        self._calls = detect_tool_format(template) if may_call else None
        self.markers = self._reasoning.markers if self._reasoning else ()
        self.markers += self._calls.markers if self._calls else ()

    def new_parsers(self) -> list[OutputParser]:
        """Return the parsers for one reply, in the order that they run."""
        prompt, reasoning = self._prompt, self._new_reasoning_parser()
        parsers = [reasoning] if reasoning else []
        if self._calls:
            format = self._calls.when_forced() if prompt.must_call else self._calls
            functions = (tool["function"] for tool in prompt.tools)
            schemas = {function["name"]: function.get("parameters") for function in functions}
            parsers.append(ToolCallParser(format, schemas, prompt.lead, prompt.parallel_calls))
        return parsers

    def new_counter(self, end_tokens: Collection[int]) -> ReasoningCounter | None:
        parser = self._new_reasoning_parser()
        return ReasoningCounter(parser, self._prompter.decode, end_tokens) if parser else None

    def _new_reasoning_parser(self) -> OutputParser | None:
        if not self._reasoning:
            return None
        if prefill := prefill_of(self._prompt):
            return self._reasoning.continuing_parser(prefill)
        return self._reasoning.parser(prompt_tail(self._prompter, self._prompt))


class MarkerRestorer:
    """Restores the markers that are special tokens, which engines skip when they detokenize."""

    def __init__(self, markers: Collection[str], prompter: Prompter) -> None:
        self._prompter = prompter
        ids = {prompter.special.get(marker): marker for marker in markers}
        self._markers = {
            id: marker
            for id, marker in ids.items()
            if id is not None and id not in prompter.end_tokens
        }

    def parse(self, delta: Delta) -> None:
        """A delta can hold many tokens, so detokenize those before a marker to find its place."""
        ids = [token.id for token in delta.tokens] if self._markers else []
        text, parts, first, position = delta.text, [], 0, 0
        for index, id in enumerate(ids):
            if not (marker := self._markers.get(id)) or marker in text:
                continue
            end = len(text)
            if index + 1 < len(ids):
                before = self._visible_text(ids[first:index], text)
                end = max(text.find(before, position), position) + len(before)
            parts += [text[position:end], marker]
            first, position = index + 1, end
        delta.text = "".join([*parts, text[position:]])

    def _visible_text(self, ids: list[int], text: str) -> str:
        """Return what the engine wrote in `text` for these tokens, less any partial character."""
        anchor, marker = next(iter(self._markers.items()))  # It preserves a leading space.
        special = self._prompter.special_by_id
        shown = [id for id in ids if id not in special or special[id] in text]
        decoded = self._prompter.decode([anchor, *shown]).removeprefix(marker)
        return decoded if decoded in text else decoded.lstrip(" \ufffd")


class ToolCallParser:
    """Buffers text from a call's opening marker on, and parses it when the reply ends."""

    def __init__(
        self, format: ToolFormat, schemas: Schemas, lead: str = "", parallel: bool = True
    ) -> None:
        self._format, self._schemas, self._parallel = format, schemas, parallel
        self._buffer = lead
        self._opened = False
        self._may_open = True

    def parse(self, delta: Delta) -> None:
        text, opening = self._buffer + delta.text, self._format.opening
        if self._format.only_at_start and not self._opened and text.strip():
            self._may_open = self._may_open and text.lstrip().startswith(opening)
        if not self._may_open:
            delta.text, self._buffer = text, ""
            return
        self._opened = opening in text
        safe = text.index(opening) if self._opened else partial_match_start(text, [opening])
        delta.text = text[:safe].rstrip()
        self._buffer = text[len(delta.text) :]
        if delta.finish:
            self._finish(delta)

    def _finish(self, delta: Delta) -> None:
        text, content, closing = self._buffer, "", self._format.content_after
        if closing and closing in text:
            end = text.rindex(closing) + len(closing)
            text, content = text[:end], text[end:]
        is_whole = self._opened and not (content and self._format.opening in content)
        if is_whole and (calls := self._format.parse(text.strip(), self._schemas)):
            delta.calls, delta.finish = calls if self._parallel else calls[:1], "tool_calls"
            delta.text += content.rstrip()
        else:
            delta.text += self._buffer
