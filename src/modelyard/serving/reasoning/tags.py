"""Reasoning that opens a reply, between two tags. Most families differ only in the tags."""

from modelyard.schemas.generation import Delta
from modelyard.serving.output_parser import OutputParser, partial_match_start
from modelyard.serving.reasoning.base import ReasoningFormat


class TaggedReasoning(ReasoningFormat):
    def __init__(self, opening: str, closing: str, markers: tuple[str, ...] = ()) -> None:
        self.opening, self.closing, self.markers = opening, closing, markers or (opening, closing)

    def recognizes(self, template: str) -> bool:
        return self.opening in template or self.closing in template

    def parser(self, prompt_tail: str) -> OutputParser:
        return TagParser(self.opening, self.closing, opened=self._is_opened_by(prompt_tail))

    def continuing_parser(self, prefill: str) -> OutputParser | None:
        is_open = prefill.lstrip().startswith(self.opening) and self.closing not in prefill
        return TagParser(self.opening, self.closing, opened=True) if is_open else None

    def answer_prefix(self, prompt: str) -> str:
        return self.closing if self._is_opened_by(prompt) else ""

    def closed_reasoning(self, prompt_tail: str, reasoning: str) -> str:
        is_open = self._is_opened_by(prompt_tail) or self.continuing_parser(prompt_tail)
        opening = "" if is_open else f"{self.opening}\n"
        return f"{opening}{reasoning}\n{self.closing}"

    def _is_opened_by(self, prompt: str) -> bool:
        return prompt.rstrip().endswith(self.opening)


class TagParser:
    """Extracts a leading block of reasoning, which the template may have `opened` already."""

    def __init__(self, opening: str, closing: str, *, opened: bool) -> None:
        self._opening, self._closing = opening, closing
        self._state = "reasoning" if opened else "start"
        self._buffer = ""
        self._after_marker = opened  # whitespace next to a marker belongs to neither part

    def parse(self, delta: Delta) -> None:
        text, self._buffer, delta.text = self._buffer + delta.text, "", ""
        if self._state == "start":
            if text.lstrip().startswith(self._opening):
                self._state, self._after_marker = "reasoning", True
                text = text.lstrip().removeprefix(self._opening)
            elif self._opening.startswith(text.lstrip()) and not delta.finish:
                self._buffer = text
                return
            else:
                self._state = "content"
        if self._state == "reasoning":
            reasoning, closed, text = self._strip_after_marker(text).partition(self._closing)
            is_complete = closed or delta.finish
            safe = (
                len(reasoning) if is_complete else partial_match_start(reasoning, [self._closing])
            )
            delta.reasoning = reasoning[:safe].rstrip()
            if not closed:
                self._buffer = reasoning[len(delta.reasoning) :]
                return
            self._state, self._after_marker = "content", True
        delta.text = self._strip_after_marker(text)

    def _strip_after_marker(self, text: str) -> str:
        text = text.lstrip() if self._after_marker else text
        self._after_marker = self._after_marker and not text
        return text
