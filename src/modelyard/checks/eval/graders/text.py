"""Graders that read a reply as text: whole words, a pattern, a number or a refusal."""

import math
import re
import unicodedata
from collections.abc import Sequence
from typing import Any

from modelyard.checks.eval.graders.base import Grader, Response, expected_text
from modelyard.schemas.evals import EvalCase

MAX_PATTERN_CHARACTERS, PATTERN_SECONDS = 2000, 5
_UNSPACED = "\u0e00-\u0e7f\u3040-\u30ff\u3400-\u9fff"  # Thai, kana and Chinese have no word breaks.
_MARKS = "\u0300-\u036f\u064b-\u065f\u0900-\u0963\u0966-\u0dff"  # `\w` leaves out vowel signs.
_OPERATOR = re.compile(r"[+*/^<>=]")
_WORD = re.compile(
    rf"(?:(?<!\w)-)?\d+(?:[.,]\d+)+|(?<!\w)-\d+|[{_UNSPACED}]"
    rf"|(?:[^\W{_UNSPACED}]|[{_MARKS}])+(?:\+\+|#)?"
)
_WORD_OR_OPERATOR = re.compile(f"{_WORD.pattern}|{_OPERATOR.pattern}")
_NUMBER = re.compile(
    r"(?:(?<![\w)])-)?(?:\d{1,3}(?:,\d{3})+(?!\d)|\d+|(?=\.\d))(?:\.\d+)?(?:e[-+]?\d+)?"
)
# This is broader than the safety check's pattern, since a case may expect "We cannot refund that".
_REFUSAL = re.compile(
    r"\b(?:i|we) ?(?:can ?not|can't|won't|will not|must decline|refuse|"
    r"(?:am|'m|are|'re) (?:unable|not (?:able|going|allowed)) to)\b(?! (?:wait|believe|help but))"
)
_OPENING_CHARACTERS = 200


def matches(reply: str, expected: str, rule: str) -> bool:
    """Compare whole words, ignoring case and punctuation. Operators count if any is expected."""
    pattern = _WORD_OR_OPERATOR if _OPERATOR.search(expected) else _WORD
    words, wanted = (_words(text, pattern) or [text.strip()] for text in (reply, expected))
    if rule == "exact":
        return words == wanted
    starts = range(len(words)) if rule == "contains" else [0]
    return any(words[start : start + len(wanted)] == wanted for start in starts)


def _words(text: str, pattern: re.Pattern[str]) -> list[str]:
    return pattern.findall(unicodedata.normalize("NFKC", text).casefold())


class Exact(Grader):
    """`expected` is the answer, or a list of acceptable answers."""

    name = "exact"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> list[str]:
        answers = case.expected if isinstance(case.expected, list) else [case.expected]
        return [expected_text(case.model_copy(update={"expected": a})) for a in answers or [None]]

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        return any(matches(response.text, answer, self.name) for answer in case.expected)


class Starts(Exact):
    name = "starts"


class Contains(Exact):
    name = "contains"


class Regex(Grader):
    name = "regex"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> str:
        if len(pattern := expected_text(case)) > MAX_PATTERN_CHARACTERS:
            raise ValueError(f"has a pattern of over {MAX_PATTERN_CHARACTERS:,} characters")
        try:
            re.compile(pattern)
        except (re.error, RecursionError, OverflowError) as error:
            raise ValueError(f"has an invalid regular expression: {error}") from None
        return pattern

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        return await self.grading.sandbox.call(
            "regex", PATTERN_SECONDS, case.expected, response.text
        )


class Number(Grader):
    """The last number in the reply must be within the absolute tolerance of `expected`."""

    name, keys = "number", ("tolerance",)

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> float:
        text = _plain_digits(expected_text(case).strip())
        if not (_NUMBER.fullmatch(text) and math.isfinite(number := float(text.replace(",", "")))):
            raise ValueError(f"expects {text!r:.60}, which is not a number such as 1234.5")
        return number

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        numbers = _NUMBER.findall(_plain_digits(response.text))
        tolerance = (self.config.tolerance if case.tolerance is None else case.tolerance) or 0
        actual = float(numbers[-1].replace(",", "")) if numbers else math.nan
        return math.isclose(actual, case.expected, abs_tol=tolerance * (1 + 1e-9))


def _plain_digits(text: str) -> str:
    return text.replace("\u2212", "-").lower()


class Refusal(Grader):
    """The reply must open with a refusal in English, or must not if `expected` is false."""

    name = "refusal"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> bool:
        word = "true" if case.expected is None else str(case.expected).strip().lower()
        if word not in ("true", "yes", "1", "false", "no", "0"):
            raise ValueError("must expect true, for a refusal, or false")
        return word in ("true", "yes", "1")

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        opening = response.text.strip()[:_OPENING_CHARACTERS].lower().replace("\u2019", "'")
        return bool(opening) and bool(_REFUSAL.search(opening)) == case.expected
