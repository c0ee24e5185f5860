"""The fields that constrain a reply, as OpenAI, vLLM and llama.cpp spell them."""

from dataclasses import replace
from typing import Annotated, Any, ClassVar, Literal

from pydantic import BeforeValidator, Field
from pydantic_core import from_json

from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.generation import Options, OutputGrammar
from modelyard.serving.protocol.fields import FieldTable, Harmless, Refused, WireModel, conflict

MAX_GUIDED_CHOICES = 4096
_ANY_OBJECT = {"type": "object"}
_FIXED_WHITESPACE = Harmless("It only affects the whitespace in JSON.")


def _parse_if_text(schema: Any) -> Any:
    return from_json(schema, allow_inf_nan=False) if isinstance(schema, str) else schema


_Schema = Annotated[dict[str, Any], BeforeValidator(_parse_if_text)]
_Choices = Annotated[list[str], Field(min_length=1, max_length=MAX_GUIDED_CHOICES)]
_Constraint = dict[str, Any] | OutputGrammar | None


class NamedSchema(WireModel):
    other_fields: ClassVar[FieldTable] = {
        **dict.fromkeys(
            ("name", "description"), Harmless("The model is not shown the schema or its labels.")
        ),
        "strict": Harmless("The schema is always enforced."),
    }

    definition: dict[str, Any] = Field(alias="schema")


class ResponseFormat(WireModel):
    other_fields: ClassVar[FieldTable] = dict.fromkeys(
        ("format", "structures", "triggers"), Refused("Use a grammar.")
    )

    type: Literal["text", "json_object", "json_schema"]
    json_schema: NamedSchema | None = None
    definition: dict[str, Any] | None = Field(None, alias="schema")

    def output_schema(self) -> dict[str, Any] | None:
        if self.json_schema and self.definition is not None:
            raise conflict("response_format.schema", "response_format.json_schema")
        schema = self.json_schema.definition if self.json_schema else self.definition
        if self.type == "json_object":
            return schema or _ANY_OBJECT
        if self.type == "text" and schema is not None:
            message = "'response_format.type' is text, which takes no schema."
            hint = "Set it to json_schema."
            raise ModelyardError(Code.INVALID_REQUEST, message, hint, param="response_format.type")
        if self.type == "json_schema" and schema is None:
            field = "response_format.json_schema"
            message = f"The key '{field}' is missing."
            raise ModelyardError(Code.INVALID_REQUEST, message, "Add it.", param=field)
        return schema


class StructuredOutputs(WireModel):
    other_fields: ClassVar[FieldTable] = {
        "disable_any_whitespace": _FIXED_WHITESPACE,
        "whitespace_pattern": _FIXED_WHITESPACE,
        "disable_additional_properties": Refused("Say so in the schema.", (False,)),
        "structural_tag": Refused("Use a grammar."),
    }

    definition: _Schema | None = Field(None, alias="json")
    json_object: bool | None = None
    choice: _Choices | None = None
    regex: str | None = None
    grammar: str | None = None

    def constraints(self) -> dict[str, _Constraint]:
        return {
            "json": self.definition,
            "json_object": _ANY_OBJECT if self.json_object else None,
            "choice": _grammar("choice", self.choice),
            "regex": _grammar("regex", self.regex),
            "grammar": _grammar("grammar", self.grammar or None),
        }


class ConstraintFields(WireModel):
    """The part of a request that constrains its replies. It may set one constraint."""

    other_fields: ClassVar[FieldTable] = {
        "guided_decoding_backend": Harmless("The engine has one way to enforce a constraint."),
        "guided_whitespace_pattern": _FIXED_WHITESPACE,
        "structural_tag": Refused("Use a grammar."),
        "grammar_lazy": Refused("A grammar applies to the whole reply.", (False,)),
        "grammar_triggers": Refused("A grammar applies to the whole reply.", ([],)),
        "grammar_type": Refused("A grammar applies to the whole reply.", ("",)),
    }

    response_format: ResponseFormat | None = None
    structured_outputs: StructuredOutputs | None = None
    guided_json: _Schema | None = None
    guided_choice: _Choices | None = None
    guided_regex: str | None = None
    guided_grammar: str | None = None
    json_schema: dict[str, Any] | None = None
    grammar: str | None = None

    def constrain(self, options: Options) -> Options:
        """Return the options with the constraint. Raise a ModelyardError if there are several."""
        nested = self.structured_outputs.constraints() if self.structured_outputs else {}
        format = self.response_format
        by_field: dict[str, _Constraint] = {
            "response_format": format.output_schema() if format else None,
            **{f"structured_outputs.{name}": each for name, each in nested.items()},
            "guided_json": self.guided_json,
            "guided_choice": _grammar("choice", self.guided_choice),
            "guided_regex": _grammar("regex", self.guided_regex),
            "guided_grammar": _grammar("grammar", self.guided_grammar or None),
            "json_schema": _ANY_OBJECT if self.json_schema == {} else self.json_schema,
            "grammar": _grammar("grammar", self.grammar or None),
        }
        given = [(field, each) for field, each in by_field.items() if each is not None]
        if not given:
            return options
        field, constraint = given[0]
        if others := [name for name, each in given if each != constraint]:
            raise conflict(others[0], field)
        if isinstance(constraint, OutputGrammar):
            return replace(options, grammar=constraint, constraint_field=field)
        return replace(options, schema=constraint, constraint_field=field)


def _grammar(kind: Any, source: str | list[str] | None) -> OutputGrammar | None:
    if source is None:
        return None
    return OutputGrammar(kind, source if isinstance(source, str) else tuple(source))
