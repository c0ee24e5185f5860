"""Formats a chat as a script, for role-play and for models with no chat template."""

import re
from collections.abc import Callable, Sequence

from modelyard.schemas.generation import Message
from modelyard.schemas.spec import Persona


class PersonaFormat:
    """Fills five small templates. The first system message is the memory; others set the scene."""

    def __init__(self, persona: Persona, shorten_memory: Callable[[str], str]) -> None:
        self._persona, self._shorten_memory = persona, shorten_memory

    def render(self, messages: Sequence[Message], *, add_generation_prompt: bool = True) -> str:
        persona, names = self._persona, self._names(messages)
        memory, *scene = [m["content"] for m in messages if m["role"] == "system"] or [""]
        parts = []
        if memory:
            parts.append(_fill(persona.memory, memory=self._shorten_memory(memory), **names))
        if scene:
            parts.append(_fill(persona.prompt, prompt="\n".join(scene), **names))
        for message in messages:
            if message["role"] != "system":
                turn = persona.bot_turn if message["role"] == "assistant" else persona.user_turn
                parts.append(_fill(turn, message=message["content"], **names))
        if add_generation_prompt:
            parts.append(_fill(persona.response, **names))
        return "".join(parts)

    def stops(self, messages: Sequence[Message]) -> list[str]:
        """Return the stop strings that keep the model from writing the user's next turn."""
        user_prefix = self._persona.user_turn.partition("{message}")[0]
        bot_suffix = self._persona.bot_turn.partition("{message}")[2]
        stop = _fill(bot_suffix + user_prefix, **self._names(messages)).rstrip(" ")
        return [stop] if stop else []

    def _names(self, messages: Sequence[Message]) -> dict[str, str]:
        """Return both speakers' names. A role's first `name` overrides the release's default."""
        names = {m["role"]: m["name"] for m in reversed(messages) if m.get("name")}
        return {
            "bot_name": names.get("assistant", self._persona.bot_name),
            "user_name": names.get("user", self._persona.user_name),
        }


def _fill(template: str, **values: str) -> str:
    """Substitute in a single pass, so that braces inside a value are not expanded."""
    return re.sub(r"{(\w+)}", lambda field: values.get(field[1], field[0]), template)
