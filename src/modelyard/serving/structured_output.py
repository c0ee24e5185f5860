"""Compiles the schemas and grammars of constrained decoding, within limits on time and size.

An engine may still reject one that passes.
"""

import json
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from functools import lru_cache
from typing import Any, TypeVar

from jsonschema import Draft202012Validator, SchemaError
from llguidance import LLMatcher
from pydantic_core import to_json
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, EMPTY_REGISTRY

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.isolation import OverLimitError, call_isolated, give_way_after
from modelyard.core.lanes import run_in_lane
from modelyard.engines.grammars import GrammarSyntax, cannot_enforce_grammar
from modelyard.engines.grammars.gbnf import to_gbnf
from modelyard.engines.grammars.lark import to_lark
from modelyard.engines.json_schema import Schema, cannot_enforce, keywords, with_root_at
from modelyard.schemas.generation import OutputGrammar, Tool
from modelyard.serving.tool_calls.base import ToolFormat

T = TypeVar("T")

MAX_SCHEMA_CHARACTERS, MAX_SCHEMA_SECONDS = 100_000, 10
MAX_GRAMMAR_CHARACTERS = 100_000
_MAX_REQUEST_BYTES = 10 * MAX_SCHEMA_CHARACTERS  # Tools also have descriptions.
_MAX_SMALL_BYTES, _USUAL_SECONDS = 4_000, 1
# Options for llguidance, which every engine uses. Given flexible whitespace, a weak model can fill
# its whole reply with it.
_GUIDANCE_OPTIONS = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


async def engine_schema(schema: Schema) -> Schema:
    """Validate a schema, and return it as engines take it."""
    return await _within_limits(_compile, schema)


async def tool_call_schema(format: ToolFormat, tools: Sequence[Tool]) -> Schema:
    """Return the schema of what follows `format.forced_prefix` in a call to one of `tools`."""
    return await _within_limits(_compile_call, format.arguments_key, format.in_list, tools)


async def validate_schemas(schemas: Iterable[Any]) -> None:
    """Raise unless replies can be checked against each schema, which no engine need enforce."""
    await _within_limits(_require_valid_schemas, list(schemas))


async def engine_grammar(grammar: OutputGrammar, syntax: GrammarSyntax) -> OutputGrammar:
    """Validate a choice, a regex or a grammar, and return it as a grammar in this syntax."""
    source = grammar.source
    size = len(source) if isinstance(source, str) else sum(map(len, source))
    if size > MAX_GRAMMAR_CHARACTERS:
        message = f"The {grammar.kind} is over the limit of {MAX_GRAMMAR_CHARACTERS:,} characters."
        raise ModelyardError(Code.INVALID_REQUEST, message, "Shorten it.")
    is_small = size <= _MAX_SMALL_BYTES
    return await run_in_lane("schema", _translate_cached, grammar, syntax, is_small=is_small)


async def conforms(text: str, schema: Schema) -> bool:
    """Return whether the text is JSON that a valid schema accepts."""
    try:
        return await run_in_lane(
            "schema", call_isolated, MAX_SCHEMA_SECONDS, _conforms, text, schema, is_small=True
        )
    except OverLimitError as limit:
        raise cannot_enforce(f"it needs {limit} to validate a reply") from None


def parameters_of(tool: Tool) -> Any:
    return tool["function"].get("parameters") or {"additionalProperties": False}


@contextmanager
def naming(field: str, *codes: Code) -> Iterator[None]:
    """Make an error about a constraint name the request's field. `codes` narrows which errors."""
    try:
        yield
    except ModelyardError as error:
        if error.param or not error.is_a(*codes or (Code.INVALID_REQUEST, Code.UNSUPPORTED)):
            raise
        message = f"'{field}' cannot be used. {error.message}"
        raise ModelyardError(error.code, message, error.hint, param=field) from None


async def _within_limits(function: Callable[..., T], *arguments: Any) -> T:
    encoded = to_json(arguments)
    if len(encoded) > _MAX_REQUEST_BYTES:
        raise _too_large()
    try:
        is_small = len(encoded) <= _MAX_SMALL_BYTES
        result: T = await run_in_lane("schema", _call_cached, function, encoded, is_small=is_small)
    except OverLimitError as limit:
        raise cannot_enforce(f"it needs {limit} to compile") from None
    return result


@lru_cache(maxsize=32)  # An application tends to send the same few schemas.
def _call_cached(function: Callable[..., Any], arguments: bytes) -> Any:
    return call_isolated(MAX_SCHEMA_SECONDS, function, *json.loads(arguments))


@lru_cache(maxsize=32)
def _translate_cached(grammar: OutputGrammar, syntax: GrammarSyntax) -> OutputGrammar:
    try:
        return call_isolated(MAX_SCHEMA_SECONDS, _translate, grammar, syntax)
    except OverLimitError as limit:
        raise cannot_enforce_grammar(f"it needs {limit} to compile") from None


# The rest runs in the helper process.


def _translate(grammar: OutputGrammar, syntax: GrammarSyntax) -> OutputGrammar:
    give_way_after(_USUAL_SECONDS)
    try:
        return OutputGrammar("grammar", to_gbnf(grammar) if syntax == "gbnf" else to_lark(grammar))
    except ValueError as error:
        raise cannot_enforce_grammar(str(error)) from None
    except RecursionError:
        raise cannot_enforce_grammar("it is nested too deeply") from None


def _conforms(text: str, schema: Schema) -> bool:
    try:
        # The empty registry prevents a $ref from being fetched over the network.
        return bool(
            Draft202012Validator(schema, registry=EMPTY_REGISTRY).is_valid(json.loads(text))
        )
    except (ValueError, RecursionError, Unresolvable, re.error):
        return False


def _compile(schema: Schema) -> Schema:
    """Compile it here first, because llama.cpp generates free text if compilation fails."""
    require_valid_schema(schema)
    schema = schema | {"x-guidance": _GUIDANCE_OPTIONS}
    if reason := LLMatcher.validate_grammar(LLMatcher.grammar_from_json_schema(json.dumps(schema))):
        raise cannot_enforce(reason.partition("\n")[0])
    return schema


def require_valid_schema(schema: Schema) -> None:
    if len(json.dumps(schema)) > MAX_SCHEMA_CHARACTERS:
        raise _too_large()
    try:
        Draft202012Validator.check_schema(schema, format_checker=None)
    except SchemaError as error:
        raise _invalid(f"at {error.json_path}, {error.message}") from None
    except RecursionError:
        raise _invalid("it is nested too deeply") from None
    resolver = EMPTY_REGISTRY.resolver_with_root(DRAFT202012.create_resource(schema))
    for keyword, value in keywords(schema):
        if keyword in ("$ref", "$dynamicRef"):
            if not str(value).startswith("#"):
                raise _invalid(f"{value} does not start with #, and nothing is fetched")
            try:
                resolver.lookup(str(value))
            except (Unresolvable, ValueError, TypeError):
                raise _invalid(f"{value} cannot be resolved") from None


def _require_valid_schemas(schemas: list[Any]) -> None:
    for schema in schemas:
        if not isinstance(schema, dict):
            raise _invalid("a tool's parameters must be an object")
        require_valid_schema(schema)


def _compile_call(arguments_key: str, in_list: bool, tools: Sequence[Tool]) -> Schema:
    _require_valid_schemas(list(map(parameters_of, tools)))
    calls, definitions = [], Schema()
    for number, tool in enumerate(tools):
        # References resolve from the root, so each tool's schema becomes a definition there.
        name, parameters = f"tool{number}", {"type": "object"} | parameters_of(tool)
        parameters = {k: v for k, v in parameters.items() if k not in ("$id", "$schema")}
        definitions[name] = with_root_at(parameters, f"#/$defs/{name}")
        properties = {
            "name": {"const": tool["function"]["name"]},
            arguments_key: {"$ref": f"#/$defs/{name}"},
        }
        shape = {"type": "object", "required": list(properties), "additionalProperties": False}
        calls.append(shape | {"properties": properties})
    schema: Schema = {"anyOf": calls}
    if in_list:
        schema = {"type": "array", "items": schema, "minItems": 1, "maxItems": 1}
    return _compile(schema | {"$defs": definitions})


def _too_large() -> ModelyardError:
    return _invalid(f"it is over the limit of {MAX_SCHEMA_CHARACTERS:,} characters")


def _invalid(reason: str) -> ModelyardError:
    return ModelyardError(
        Code.INVALID_REQUEST,
        f"The JSON schema is not valid: {reason:.300}.",
        "Fix it. Schemas are read as JSON Schema draft 2020-12.",
    )
