"""Finds the field in which an external endpoint takes a choice, a regex or a grammar.

Servers name it differently, and most ignore a field that they do not know. So a field is used
only once the server has obeyed it.
"""

from collections.abc import Callable
from contextlib import aclosing
from typing import Any

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import OutputGrammar
from modelyard.serving.structured_output import engine_grammar
from modelyard.serving.text_endpoint import Deltas

_SPELLINGS = ("structured_outputs", "guided", "grammar")  # vLLM's, older vLLM's and llama.cpp's
_UNLIKELY_REPLY = "zq7k"


async def constraint_fields(grammar: OutputGrammar, spelling: str) -> dict[str, Any]:
    if spelling == "structured_outputs":
        return {spelling: {grammar.kind: grammar.source}}
    if spelling == "guided":
        return {f"guided_{grammar.kind}": grammar.source}
    return {spelling: (await engine_grammar(grammar, "gbnf")).source}


async def find_spelling(reply_with: Callable[[dict[str, Any]], Deltas]) -> str:
    """Return the first spelling that the server obeys, or raise `unsupported`."""
    refusal = ""
    for spelling in _SPELLINGS:
        fields = await constraint_fields(OutputGrammar("choice", (_UNLIKELY_REPLY,)), spelling)
        try:
            if await _is_unlikely_reply(reply_with(fields)):
                return spelling
        except ModelyardError as error:
            if not error.is_a(Code.INVALID_REQUEST):
                raise
            refusal = f" {error.message}"
    message = f"The external endpoint enforces no choice, regex or grammar.{refusal}"
    raise ModelyardError(Code.UNSUPPORTED, message, "Try a JSON schema in 'response_format'.")


async def _is_unlikely_reply(deltas: Deltas) -> bool:
    text = ""
    async with aclosing(deltas):
        async for delta in deltas:
            if not _UNLIKELY_REPLY.startswith((text := text + delta.text).strip()):
                break
    return text.strip() == _UNLIKELY_REPLY
