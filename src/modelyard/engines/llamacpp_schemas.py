"""Strict structured output on llama.cpp, which silently ignores parts of a JSON schema."""

import json
from collections import defaultdict
from collections.abc import AsyncGenerator
from contextlib import aclosing

from jsonschema import Draft202012Validator, ValidationError
from referencing import Registry
from referencing.exceptions import Unresolvable

from modelyard.core.errors import Code, ModelyardError
from modelyard.engines.grammars import cannot_enforce_grammar
from modelyard.engines.json_schema import Schema, cannot_enforce, keywords
from modelyard.schemas.generation import Delta

_SUPPORTED_KEYWORDS = {
    *("type", "enum", "const", "anyOf", "$ref", "minLength", "maxLength"),
    *("properties", "required", "additionalProperties"),
    *("items", "prefixItems", "minItems", "maxItems"),
}


async def enforce_schema(
    schema: Schema, deltas: AsyncGenerator[Delta, None]
) -> AsyncGenerator[Delta, None]:
    """Pass the deltas through, raising UNSUPPORTED if llama.cpp does not enforce the schema.

    It can ignore even supported keywords when they are combined, so each reply is validated too.
    """
    for keyword, _ in keywords(schema):
        if keyword in Draft202012Validator.VALIDATORS and keyword not in _SUPPORTED_KEYWORDS:
            raise cannot_enforce(f"llama.cpp does not support '{keyword}'")
    texts: defaultdict[int, str] = defaultdict(str)
    async with aclosing(deltas):
        async for delta in deltas:
            texts[delta.index] += delta.text
            if delta.finish == "stop":
                _validate(texts[delta.index], schema)
            yield delta


async def explain_grammar_errors(
    deltas: AsyncGenerator[Delta, None],
) -> AsyncGenerator[Delta, None]:
    """Pass the deltas through, raising UNSUPPORTED if llama.cpp rejects the grammar."""
    try:
        async with aclosing(deltas):
            async for delta in deltas:
                yield delta
    except ModelyardError as error:
        if error.is_a(Code.INVALID_REQUEST) and "grammar" in error.message:
            raise cannot_enforce_grammar("llama.cpp finds it left-recursive or too large") from None
        raise


def _validate(reply: str, schema: Schema) -> None:
    try:
        # The empty registry prevents a $ref from being fetched over the network.
        Draft202012Validator(schema, registry=Registry()).validate(json.loads(reply))
    except ValidationError as error:
        raise cannot_enforce(f"the reply violated '{error.validator}'") from None
    except (ValueError, RecursionError, Unresolvable):
        raise cannot_enforce("the reply could not be validated") from None
