"""GBNF, which every build of llama.cpp enforces.

Some builds take Lark too, but with a SentencePiece vocabulary they then let spaces through, and
write free text after the first token that they did not expect.
"""

import re
import warnings
from collections.abc import Iterable
from itertools import groupby
from os.path import commonprefix
from re import _parser  # type: ignore[attr-defined]
from typing import Any

from llguidance.gbnf_to_lark import is_lark_syntax

from modelyard.engines.grammars.gbnf_limits import NO_CHARACTER, require_within_limits
from modelyard.schemas.generation import OutputGrammar

_CLASSES = {"DIGIT": "0-9", "WORD": "0-9A-Za-z_", "SPACE": r"\x09-\x0d "}
_LAST_CHARACTER = "\U0010ffff"
_COMPLEMENTS = {
    "DIGIT": rf"\x01-\x2f\x3a-{_LAST_CHARACTER}",
    "WORD": rf"\x01-\x2f\x3a-\x40\x5b-\x5e\x60\x7b-{_LAST_CHARACTER}",
    "SPACE": rf"\x01-\x08\x0e-\x1f\x21-{_LAST_CHARACTER}",
}


def to_gbnf(grammar: OutputGrammar) -> str:
    """Return a grammar that llama.cpp can afford, or raise a ValueError that says why not."""
    source = grammar.source
    if not isinstance(source, str):
        if any("\0" in choice for choice in source):
            raise ValueError(NO_CHARACTER)
        return f"root ::= {_from_choices(sorted(set(source)))}"
    if grammar.kind == "regex":
        source = f"root ::= {_from_regex(source)}"
    elif is_lark_syntax(source):
        raise ValueError("llama.cpp takes GBNF, not Lark")
    require_within_limits(without_unicode_escapes(source))
    return source


def without_unicode_escapes(gbnf: str) -> str:
    """Write out the escapes that llguidance's GBNF parser garbles, by dropping leading zeros."""

    def written_out(escape: re.Match[str]) -> str:
        return escape[0] if escape[1] == "\\" else _escape(int(escape[1][1:], 16))

    return re.sub(r"\\(\\|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8})", written_out, gbnf)


def _from_choices(choices: list[str]) -> str:
    """Share the prefixes of sorted choices, since llama.cpp tries each branch on every token."""
    prefix = commonprefix(choices)  # noqa: RUF071
    literal = '"' + "".join(_escape(ord(character)) for character in prefix) + '"'
    if len(choices) == 1:
        return literal
    groups = groupby((choice[len(prefix) :] for choice in choices), key=lambda rest: rest[:1])
    return f"{literal} ({' | '.join(_from_choices(list(group)) for _, group in groups)})"


def _from_regex(regex: str) -> str:
    try:
        with warnings.catch_warnings(action="error"):  # It warns of sets such as [[:alpha:]].
            parsed = _parser.parse(regex)
    except (re.error, Warning, OverflowError) as error:
        raise ValueError(str(error)) from None
    if parsed.state.flags & (re.IGNORECASE | re.MULTILINE):
        raise ValueError("llama.cpp does not support the flags i and m")
    return _sequence(parsed, bool(parsed.state.flags & re.DOTALL), (True, True))


def _sequence(items: Any, dot_all: bool, edges: tuple[bool, bool]) -> str:
    """`edges` says whether the sequence starts the reply and ends it, where anchors are moot."""
    parts = (
        _item(operator.name, value, dot_all, (edges[0] and not n, edges[1] and n == len(items) - 1))
        for n, (operator, value) in enumerate(items)
    )
    return " ".join(parts) or '""'


def _item(operator: str, value: Any, dot_all: bool, edges: tuple[bool, bool]) -> str:
    match operator:
        case "LITERAL":
            return f'"{_escape(value)}"'
        case "NOT_LITERAL":
            return f"[^{_escape(value)}]"
        case "ANY":
            return "." if dot_all else r"[^\n]"
        case "IN":
            return f"[{''.join(_class_members(value))}]"
        case "BRANCH":
            return f"({' | '.join(_sequence(each, dot_all, edges) for each in value[1])})"
        case "SUBPATTERN" if not (value[1] or value[2]):  # A group that sets no flags.
            return f"({_sequence(value[3], dot_all, edges)})"
        case "MAX_REPEAT" | "MIN_REPEAT":
            most = "" if value[1] == _parser.MAXREPEAT else value[1]
            return f"({_sequence(value[2], dot_all, (False, False))}){{{value[0]},{most}}}"
        case "AT" if edges[0] and "BEGINNING" in value.name:
            return '""'
        case "AT" if edges[1] and "END" in value.name:
            return '""'
    raise ValueError(
        "llama.cpp does not support lookarounds, backreferences, inner anchors or a group's flags"
    )


def _class_members(members: Iterable[tuple[Any, Any]]) -> Iterable[str]:
    for operator, value in members:
        match operator.name:
            case "NEGATE":
                yield "^"
            case "LITERAL":
                yield _escape(value)
            case "RANGE":
                yield "-".join(map(_escape, value))
            case _:  # A category, such as CATEGORY_NOT_DIGIT.
                yield (_COMPLEMENTS if "NOT" in value.name else _CLASSES)[value.name.split("_")[-1]]


def _escape(code: int) -> str:
    if 0xD800 <= code <= 0xDFFF:
        raise ValueError("it has a surrogate, which is not a character")
    return chr(code) if code > 0x7F or chr(code).isalnum() else f"\\x{code:02x}"
