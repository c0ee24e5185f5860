"""Builds chat messages from a conversation that arrives as typed items or content blocks."""

import base64
from dataclasses import dataclass, field
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import MAX_MESSAGES, MAX_TOOLS, Message
from modelyard.serving.protocol.chats import join_texts, tool_call

_ENCODED_PREFIX = "modelyard:"


@dataclass
class _Turn:
    role: str
    texts: list[str] = field(default_factory=list)
    reasoning: list[str] = field(default_factory=list)
    calls: list[dict[str, Any]] = field(default_factory=list)
    call_id: str = ""

    def message(self) -> Message:
        """Leave out empty keys, whose presence changes some templates' output."""
        optional = {
            "reasoning_content": join_texts(filter(None, self.reasoning)),
            "tool_calls": self.calls,
            "tool_call_id": self.call_id,
        }
        message = {"role": self.role, "content": join_texts(filter(None, self.texts))}
        return message | {key: value for key, value in optional.items() if value}


class Transcript:
    """Joins consecutive parts with one role into one message, as many templates require."""

    def __init__(self) -> None:
        self._turns: list[_Turn] = []
        self._call_ids: set[str] = set()

    def add_text(self, role: str, text: str) -> None:
        self._turn(role).texts.append(text)

    def add_reasoning(self, text: str) -> None:
        self._turn("assistant").reasoning.append(text)

    def add_call(self, id: str, name: str, arguments: dict[str, Any]) -> None:
        if len(calls := self._turn("assistant").calls) == MAX_TOOLS:
            message = f"An assistant turn has over {MAX_TOOLS} tool calls, which is its limit."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Give fewer.")
        calls.append(tool_call(id, name, arguments))
        self._call_ids.add(id)

    def add_result(self, call_id: str, text: str) -> None:
        if call_id not in self._call_ids:
            raise ModelyardError(
                Code.INVALID_REQUEST,
                f"The result of the tool call {call_id!r:.80} does not follow that call.",
                "Send the whole conversation, since the server stores none of it.",
            )
        self._start(_Turn("tool", [text], call_id=call_id))

    def messages(self) -> list[Message]:
        return [turn.message() for turn in self._turns]

    def _turn(self, role: str) -> _Turn:
        if not self._turns or self._turns[-1].role != role:
            self._start(_Turn(role))
        return self._turns[-1]

    def _start(self, turn: _Turn) -> None:
        if len(self._turns) == MAX_MESSAGES:
            message = f"The chat has over {MAX_MESSAGES:,} messages and tool results, its limit."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Give fewer.")
        self._turns.append(turn)


def encode_reasoning(text: str) -> str:
    """Return reasoning as an opaque string for a client to send back. It is not encrypted."""
    return _ENCODED_PREFIX + base64.b64encode(text.encode()).decode()


def decode_reasoning(encoded: str, field: str) -> str:
    """Invert `encode_reasoning`, or raise an error that names the request's `field`."""
    try:
        if encoded.startswith(_ENCODED_PREFIX):
            return base64.b64decode(encoded.removeprefix(_ENCODED_PREFIX), validate=True).decode()
    except ValueError:
        pass
    message = f"The reasoning in '{field}' was not written by Modelyard, so it cannot be read."
    raise ModelyardError(Code.UNSUPPORTED, message, "Leave that reasoning out.", param=field)
