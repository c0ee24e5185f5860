"""Mistral: a JSON list of calls or, since tokenizer v11, each name followed by its arguments."""

import hashlib
import re

from modelyard.serving.tool_calls.base import RawCall, Schemas, ToolFormat, decode_json_values

# Mistral Small 3.2 puts the call's id between its name and its arguments.
_HEADER = r"\s*\[TOOL_CALLS\]\s*(?:([\w.-]+)(?:\[CALL_ID\]\w*)?(?:\[ARGS\])?\s*)?"


def _decode(text: str, schemas: Schemas) -> list[RawCall]:
    calls: list[RawCall] = []
    for match, value in decode_json_values(text, _HEADER):
        calls += [{"name": match[1], "arguments": value}] if match[1] else value
    return calls


def _map_call_id(id: str) -> str:
    """The templates reject any id that is not nine letters or digits."""
    return (
        id if re.fullmatch(r"[A-Za-z0-9]{9}", id) else hashlib.sha256(id.encode()).hexdigest()[:9]
    )


FORMAT = ToolFormat(
    name="Mistral",
    recognizes=lambda template: "[TOOL_CALLS]" in template,
    opening="[TOOL_CALLS]",
    decode=_decode,
    markers=("[TOOL_CALLS]", "[CALL_ID]", "[ARGS]"),
    map_call_id=_map_call_id,
    forced_prefix="[TOOL_CALLS]",
    in_list=True,
)
