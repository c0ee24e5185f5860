"""llguidance's Lark syntax, which OpenVINO, transformers and vLLM enforce."""

import json
import re

from llguidance import LLMatcher, regex_to_lark
from llguidance.gbnf_to_lark import gbnf_to_lark, is_lark_syntax

from modelyard.engines.grammars.gbnf import without_unicode_escapes
from modelyard.schemas.generation import OutputGrammar

_TOKEN = re.compile(r'//.*|"(?:\\.|[^"\\])*"|/(?:\\.|[^/\\])+/')  # A comment, a string or a regex.


def to_lark(grammar: OutputGrammar) -> str:
    """Return a grammar that llguidance compiles, or raise a ValueError that says why not."""
    source = grammar.source
    if not isinstance(source, str):
        choices = " | ".join(json.dumps(choice, ensure_ascii=False) for choice in source)
        return _validated(f"start: CHOICE\nCHOICE: {choices}")
    if grammar.kind == "regex":
        return _validated(f"start: /{regex_to_lark(source)}/")
    return _validated(source) if is_lark_syntax(source) else _from_gbnf(source)


def _from_gbnf(gbnf: str) -> str:
    """Make the whole grammar one lexeme, unless it is recursive.

    llguidance's lexer is greedy, so in `[a-z]+ "s"` a first lexeme would never leave an s.
    """
    try:
        lark = gbnf_to_lark(without_unicode_escapes(gbnf))
    except Exception as error:  # It raises the base class.
        raise ValueError(str(error)) from None
    # In GBNF, a dot matches a newline too.
    lark = _TOKEN.sub(lambda token: "/(?s:.)/" if token[0] == "/./" else token[0], lark)
    try:
        return _validated(re.sub(r"(?m)^start:", "start: _WHOLE_REPLY\n_WHOLE_REPLY:", lark))
    except ValueError:
        return _validated(lark)


def _validated(lark: str) -> str:
    if reason := LLMatcher.validate_grammar(LLMatcher.grammar_from_lark(lark)):
        raise ValueError(" ".join(reason.split()))
    return lark
