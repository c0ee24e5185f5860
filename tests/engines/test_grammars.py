"""Choices, regexes and grammars mean the same in GBNF and in Lark, and costly ones are refused."""

import re

import pytest
from llguidance import LLMatcher, LLTokenizer

from modelyard.engines.grammars.gbnf import to_gbnf
from modelyard.engines.grammars.lark import to_lark
from modelyard.schemas.generation import OutputGrammar

BYTES = LLTokenizer("byte")
TEXTS = [
    "",
    "a",
    "ab",
    "abs",
    "A-1",
    "12-3",
    "123-45",
    "é你",
    '"\\/]^',
    "a b",
    "a\nb",
    "(())",
    "(()",
]
JSON = r"""
root   ::= object
value  ::= object | array | string | [0-9]+ ws  # A comment.
object ::= "{" ws (string ":" ws value ("," ws string ":" ws value)*)? "}" ws
array  ::= "[" ws (value ("," ws value)*)? "]" ws
string ::= "\"" ([^"\\\x00-\x1F] | "\\" ["\\bfnrt])* "\"" ws
ws     ::= | " " | "\n" [ \t]{0,20}
"""


def accepted(grammar, texts=TEXTS):
    def accepts(text):
        matcher = LLMatcher(BYTES, LLMatcher.grammar_from_lark(to_lark(grammar)), log_level=0)
        return matcher.consume_tokens(list(text.encode())) and matcher.is_accepting()

    return list(filter(accepts, texts))


def through_gbnf(grammar):
    return OutputGrammar("grammar", to_gbnf(grammar))


@pytest.mark.parametrize(
    "regex",
    [
        r"^\d{2,3}-\d+$",
        r"^a$|^ab$",
        r"[a-z]+?s",
        r"(?:a|b)*",
        r"[^a\d]+",
        r"a[^b]b",
        r"\w\s\w",
        r"\D\W\S",
        r"(?s)a.b",
        r"[é你]{2}",
        r'["\\/\]^]+',
        "",
    ],
)
def test_a_regex_accepts_the_same_texts_in_both_syntaxes(regex):
    grammar = OutputGrammar("regex", regex)
    expected = [text for text in TEXTS if re.fullmatch(regex, text)]

    assert expected
    assert accepted(grammar) == expected
    assert accepted(through_gbnf(grammar)) == expected


def test_choices_may_be_prefixes_of_each_other_and_hold_any_character():
    choices = ["", "a", "ab", "é你", '"\\/]^', "a\nb"]
    grammar = OutputGrammar("choice", (*choices, "a"))

    assert accepted(grammar) == choices
    assert accepted(through_gbnf(grammar)) == choices


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ('root ::= word "s"\nword ::= [a-z]+', ["abs"]),
        ('root ::= ("(" root ")")?', ["", "(())"]),
        (r'root ::= "\u00e9" [\u4e00-\u9fff]', ["é你"]),
        ('root ::= "a" . "b"', ["a b", "a\nb"]),
        ('start: "a" "b"?', ["a", "ab"]),
    ],
)
def test_a_grammar_keeps_its_meaning_in_lark(source, expected):
    assert accepted(OutputGrammar("grammar", source)) == expected


@pytest.mark.parametrize(
    "grammar",
    [
        OutputGrammar("grammar", JSON),
        OutputGrammar("regex", r"[\w.+-]+@[\w-]+\.[a-z]{2,10}( .{0,1000})?"),
        OutputGrammar("choice", tuple(f"label {n}" for n in range(4096))),
    ],
)
def test_ordinary_constraints_are_within_the_limits(grammar):
    assert "root" in to_gbnf(grammar)
    assert "start" in to_lark(grammar)


@pytest.mark.parametrize(
    ("kind", "source", "reason"),
    [
        ("grammar", 'root ::= "x" | "ok " a\na ::= "a" a "b" | "a" a "c" | ""', "ways to go on"),
        ("grammar", 'root ::= root "a" | "b"', "left-recursive"),
        ("grammar", 'root ::= "a"{1001}', "repeats too much"),
        ("grammar", 'root ::= "a"{3,2}', "minimum"),
        ("grammar", "root ::= other", "no rule 'other'"),
        ("grammar", 'root ::= "a', "not valid GBNF"),
        ("grammar", "root ::= [z-a]", "character class"),
        ("grammar", 'start: "a"', "not Lark"),
        ("regex", "(.{0,100}){0,100}", "ways to go on"),
        ("grammar", r'root ::= "a\x00"', "no reply can have"),
        ("regex", r"a[^\s\S]", "no reply can have"),
        ("choice", ("a", "b\0"), "no reply can have"),
        ("regex", "(?i)a", "flags"),
        ("regex", r"(a)\1", "backreferences"),
        ("regex", "a^b", "anchors"),
        ("regex", "[[:alpha:]]", "nested set"),
        ("regex", "(a", "unterminated"),
    ],
)
def test_what_llamacpp_cannot_enforce_or_afford_is_refused(kind, source, reason):
    with pytest.raises(ValueError, match=reason):
        to_gbnf(OutputGrammar(kind, source))


@pytest.mark.parametrize(
    ("kind", "source"),
    [("regex", "(a"), ("regex", "(?=a)a"), ("grammar", "root ::= other"), ("grammar", "start: (")],
)
def test_what_llguidance_cannot_compile_is_refused(kind, source):
    with pytest.raises(ValueError, match=r"error|not found|Expect"):
        to_lark(OutputGrammar(kind, source))
