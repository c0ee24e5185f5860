"""What a tool call format defines."""

import json
import re
import secrets
import string
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from modelyard.schemas.generation import Call

RawCall = dict[str, Any]  # A tool's `name`, and its `arguments` as a dict.
Schemas = Mapping[str, Any]  # By the name of each offered tool, the JSON Schema of its arguments.

_DECODER = json.JSONDecoder()


class ToolFormat(NamedTuple):
    name: str
    recognizes: Callable[[str], bool]  # takes a chat template
    opening: str
    # It takes the reply from `opening` on, and raises ValueError unless that is all calls.
    decode: Callable[[str, Schemas], list[RawCall]]
    markers: tuple[str, ...] = ()  # These may be special tokens, which engines leave out.
    only_at_start: bool = False
    content_after: str = ""  # If the model may go on writing after its calls, their last marker.
    # It writes earlier calls into a message, for the templates that do not read `tool_calls`.
    encode: Callable[[Sequence[RawCall]], str] | None = None
    # It maps the id of an earlier call to one that the template accepts.
    map_call_id: Callable[[str], str] | None = None
    # To force a call: the text that starts the reply, and the shape of the JSON that follows.
    forced_prefix: str = ""
    arguments_key: str = "arguments"
    in_list: bool = False

    def parse(self, text: str, schemas: Schemas) -> list[Call] | None:
        """Return the calls in `text`, or None unless it is all well-formed calls to known tools."""
        try:
            found = [
                (call["name"], call.get("arguments", call.get("parameters", {})))
                for call in self.decode(text, schemas)
            ]
            if found and all(name in schemas and isinstance(args, dict) for name, args in found):
                return [Call(_new_call_id(), name, _strict_json(args)) for name, args in found]
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            pass
        return None

    def when_forced(self) -> "ToolFormat":
        """Return the format of a forced call, which is JSON because engines constrain only that."""
        prefix = self.forced_prefix.strip()

        def decode(text: str, schemas: Schemas) -> list[RawCall]:
            value = json.loads(text.removeprefix(prefix))
            return list(value) if self.in_list else [value]

        return self._replace(opening=prefix, decode=decode, only_at_start=False, content_after="")


def decode_json_values(text: str, separator: str) -> list[tuple[re.Match[str], Any]]:
    """Decode JSON values that each follow `separator`, which is ignored inside JSON strings."""
    found, position, pattern = [], 0, re.compile(separator)
    while (match := pattern.match(text, position)) and match.end() < len(text):
        value, position = _DECODER.raw_decode(text, match.end())
        found.append((match, value))
    if not match and text[position:].strip():
        raise ValueError("Text follows the calls")
    return found


def _strict_json(value: Any) -> str:
    """Raise a ValueError for NaN or a lone surrogate, which a client could not read."""
    return json.dumps(value, ensure_ascii=False, allow_nan=False).encode().decode()


def _new_call_id() -> str:
    # Mistral's templates reject any id that is not nine letters or digits.
    return "".join(secrets.choice(string.ascii_letters + string.digits) for _ in range(9))
