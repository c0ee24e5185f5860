"""The checks of what a model says: golden outputs, and accuracy on a labelled file."""

import re
import unicodedata
from os.path import commonprefix
from pathlib import Path

from modelyard.domain.digest import digest_of
from modelyard.domain.evidence import Verdict
from modelyard.domain.regression import CheckResult, Measurement
from modelyard.domain.suites import Accuracy, Golden
from modelyard.domain.text import beside
from modelyard.record_files import invalid
from modelyard.regression.case.checking import Checking
from modelyard.regression.case.subject import Example


async def golden(checking: Checking, check: Golden) -> CheckResult:
    examples = checking.subject.examples(Path(check.file), check.max_tokens)
    outputs = await _answers(checking, examples)
    work = digest_of([each.asked for each in examples], check.max_tokens)
    then = checking.baseline_for(work)
    given = [each.expected for each in examples]
    wanted = [
        a if a is not None else b
        for a, b in zip(given, then.outputs if then else given, strict=True)
    ]
    pairs = [
        (e.where, want, got)
        for e, want, got in zip(examples, wanted, outputs, strict=True)
        if want is not None
    ]
    wrong = [
        (where, want.strip(), got.strip())
        for where, want, got in pairs
        if want.strip() != got.strip()
    ]
    same = len(pairs) - len(wrong)
    summary = (
        f"{same} of {len(pairs)} outputs are the same."
        if pairs
        else f"{len(outputs)} outputs were taken."
    )
    now = Measurement(value=same / len(pairs) if pairs else 1, outputs=outputs)
    result = checking.result(now, work, "the same", summary, has_limit=bool(pairs))
    if now.value < check.min_share:
        where, want, got = wrong[0]
        start = max(len(commonprefix([want, got])) - 20, 0)  # noqa: RUF071
        result.verdict = Verdict.FAILED
        result.summary += (
            f" At {where}, {want[start : start + 60]!r} became {got[start : start + 60]!r}."
        )
    return result


async def accuracy(checking: Checking, check: Accuracy) -> CheckResult:
    examples = checking.subject.examples(Path(check.file), check.max_tokens)
    if bare := next((each for each in examples if each.expected is None), None):
        raise invalid(
            f"{check.file}, {bare.where}, has no label.", "Give each its label, expected or answer."
        )
    outputs = await _answers(checking, examples)
    marks = "".join(
        "01"[_matches(got, each.expected or "", check.match)]
        for each, got in zip(examples, outputs, strict=True)
    )
    work = digest_of(
        [(each.asked, each.expected) for each in examples], check.match, check.max_tokens
    )
    now = Measurement(value=marks.count("1") / len(marks), outputs=[marks])
    then = checking.baseline_for(work)
    least = max(check.min or 0, then.value - check.max_drop if then else 0)
    summary = f"{marks.count('1')} of {len(marks)} are right: {beside(now.value, least)}"
    result = checking.result(
        now,
        work,
        "right",
        summary + f" against {least:.4g}" * bool(least) + ".",
        has_limit=bool(check.min),
    )
    if now.value < least - 1e-9:
        lost = [n for n, mark in enumerate(marks) if mark == "0"]
        first = next((n for n in lost if then and then.outputs[0][n] == "1"), lost[0])
        result.verdict = Verdict.FAILED
        where, _, expected, _ = examples[first]
        result.summary += f" At {where}, it said {outputs[first]!r:.60} for {expected!r:.60}."
    return result


async def _answers(checking: Checking, examples: list[Example]) -> list[str]:
    """One at a time, since an engine's arithmetic can depend on what else is in a batch."""
    outputs = []
    for number, example in enumerate(examples):
        checking.progress(number / len(examples), example.where)
        outputs.append(await example.answer())
    return outputs


def _matches(got: str, wanted: str, how: str) -> bool:
    """By whole words, whatever their case and the punctuation around them."""
    said, label = (_words(text) or [text.strip()] for text in (got, wanted))
    starts = range(len(said)) if how == "contains" else [0]
    return (
        said == label if how == "exact" else any(said[n : n + len(label)] == label for n in starts)
    )


def _words(text: str) -> list[str]:
    return re.findall(r"-?\d+(?:[.,]\d+)+|-\d+|\w+", unicodedata.normalize("NFKC", text).casefold())
