"""gpt-oss: a reply is a series of messages, and those in the `analysis` channel are reasoning."""

import re

from modelyard.schemas.generation import Delta, Message
from modelyard.serving.output_parser import OutputParser, partial_match_start
from modelyard.serving.reasoning.base import ReasoningFormat

_START, _CHANNEL, MESSAGE = "<|start|>", "<|channel|>", "<|message|>"
RECIPIENT = f"{_START}assistant to="
_ENDS = ("<|end|>", "<|call|>", "<|return|>")
_END = re.compile("|".join(map(re.escape, _ENDS)))


def recognizes(template: str) -> bool:
    return _CHANNEL in template and MESSAGE in template


class Harmony(ReasoningFormat):
    markers = (_START, _CHANNEL, MESSAGE, "<|constrain|>", *_ENDS)
    efforts = ("low", "medium", "high")

    def recognizes(self, template: str) -> bool:
        return recognizes(template)

    def parser(self, prompt_tail: str) -> OutputParser:
        return _ChannelParser(in_answer=prompt_tail.endswith(MESSAGE))

    def continuing_parser(self, prefill: str) -> OutputParser:
        return _ChannelParser(in_answer=True)

    def answer_prefix(self, prompt: str) -> str:
        return "" if prompt.endswith(MESSAGE) else f"{_CHANNEL}final{MESSAGE}"

    def closed_reasoning(self, prompt_tail: str, reasoning: str) -> str:
        analysis = f"{_CHANNEL}analysis{MESSAGE}{reasoning}{_ENDS[0]}"
        return f"{analysis}{_START}assistant{_CHANNEL}final{MESSAGE}"

    def for_template(self, message: Message) -> Message:
        """The template reads `thinking`, and refuses a call that has both that and content."""
        if not (thinking := message.get("reasoning_content")):
            return message
        if message.get("tool_calls") and message["content"]:
            return message | {"content": f"{thinking}\n{message['content']}"}
        return message | {"thinking": thinking}


class _ChannelParser:
    """Routes each message's body by its header. A tool call stays in the text, after RECIPIENT."""

    def __init__(self, *, in_answer: bool) -> None:
        self._field = "text" if in_answer else None  # The delta's field, or None in a header.
        self._used_fields: set[str] = set()
        self._buffer = ""

    def parse(self, delta: Delta) -> None:
        text, parts = self._buffer + delta.text, {"text": "", "reasoning": ""}
        while True:
            if not self._field:
                if MESSAGE not in text:
                    break
                header, _, text = text.partition(MESSAGE)
                self._field, prefix = self._route(header)
                parts[self._field] += prefix
            if not (end := _END.search(text)):
                safe = len(text) if delta.finish else partial_match_start(text, _ENDS)
                parts[self._field] += text[:safe]
                text = text[safe:]
                break
            parts[self._field] += text[: end.start()]
            text, self._field = text[end.end() :], None
        if delta.finish and not self._used_fields and _CHANNEL not in text:
            parts["text"] += text  # The model wrote no header at all.
        delta.text, delta.reasoning, self._buffer = parts["text"], parts["reasoning"], text

    def _route(self, header: str) -> tuple[str, str]:
        """Return the field for the message with this header, and the text that starts it."""
        recipient = re.search(r"\bto=([^\s<]+)", header)
        field = "reasoning" if f"{_CHANNEL}analysis" in header and not recipient else "text"
        prefix = "\n" if field in self._used_fields else ""
        self._used_fields.add(field)
        return field, f"{prefix}{RECIPIENT}{recipient[1]}{MESSAGE}" if recipient else prefix
