"""The checks of what a model says: golden outputs, and accuracy on a labelled file."""

import json
from abc import ABC
from os.path import commonprefix
from pathlib import Path
from typing import NamedTuple

from modelyard.checks.base import CheckContext
from modelyard.checks.baseline.base import BaselineCheck, C, matching_baseline, workload_digest
from modelyard.checks.baseline.examples import Example
from modelyard.checks.eval.graders.text import matches
from modelyard.checks.presentation import SampleReply, Samples
from modelyard.checks.subject import Subject
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_against_limit, pluralize
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.images import abbreviated
from modelyard.schemas.regression import Measurement
from modelyard.schemas.suites import Accuracy, Golden
from modelyard.schemas.tasks import GENERATING, Task

_MAX_DIFFERENCES = 100
_MAX_SHOWN, _SHOWN_CHARACTERS = 10, 500
_ROUNDING = 1e-9


class Answers(NamedTuple):
    examples: list[Example]
    outputs: list[str]
    measurement: Measurement


class AnswerCheck(BaselineCheck[C, Answers], ABC):
    def as_baseline(self, measurement: Answers) -> Measurement:
        return measurement.measurement

    def samples(self, evidence: Evidence) -> Samples:
        replies = [SampleReply(*each) for each in evidence.details.get("wrong", ())]
        return Samples("The answers that are not as expected", replies)


class GoldenCheck(AnswerCheck[Golden]):
    """Baseline outputs are matched by their prompts, so a line can be added or moved."""

    name, config_type, unit = "golden", Golden, "the same"

    async def measure(self, context: CheckContext[Golden, Answers]) -> Answers:
        config, subject = context.config, context.subject
        examples = await subject.examples(Path(config.file), config.max_tokens)
        outputs = await _answer_all(examples, subject)
        keys = [digest_of(example.input)[:12] for example in examples]
        now = Measurement(
            work=workload_digest(config.max_tokens), value=1, outputs=outputs, asked=keys
        )
        return Answers(examples, outputs, now)

    def judge(self, context: CheckContext[Golden, Answers], measurement: Answers) -> Evidence:
        examples, outputs, now = measurement
        baseline = matching_baseline(context, now.work)
        accepted = dict(zip(baseline.asked, baseline.outputs, strict=False)) if baseline else {}
        compared, changes, wrong = 0, [], []
        for example, key, output in zip(examples, now.asked, outputs, strict=True):
            expected = accepted.get(key) if example.expected is None else example.expected
            if expected is not None:
                compared += 1
                if output.strip() not in map(str.strip, example.acceptable(expected)):
                    changes.append(_describe_change(example, expected.strip(), output.strip()))
                    wrong.append(_wrong_answer(example, expected, output))
        now.value = 1 - len(changes) / (compared or 1)

        sentences = (
            [f"{len(changes)} of {pluralize(compared, 'output')} changed."] if compared else []
        )
        if new := len(examples) - compared:
            sentences.append(f"{pluralize(new, 'output')} had nothing to be compared with.")
        evidence = self.unjudged(context, now, " ".join(sentences), has_limit=bool(compared))
        evidence.details["differences"] = changes[:_MAX_DIFFERENCES]
        evidence.details["wrong"] = wrong[:_MAX_SHOWN]
        evidence.limits = {"value": context.config.min_share} if compared else {}
        if new:
            evidence.metrics.pop("baseline", None)
            evidence.details["asks_for_baseline"] = not context.is_accepting
        if not compared:
            evidence.verdict, evidence.metrics = Verdict.MEASURED, {}
        elif now.value < context.config.min_share - _ROUNDING:
            evidence.verdict = Verdict.FAILED
            evidence.summary += f" {changes[0]}"
        return _fail_if_silent(evidence, outputs, context.subject.task)


class AccuracyCheck(AnswerCheck[Accuracy]):
    """The accuracy check. Its baseline stores a string of 1s and 0s, one for each answer."""

    name, config_type, unit = "accuracy", Accuracy, "right"

    async def measure(self, context: CheckContext[Accuracy, Answers]) -> Answers:
        config, subject = context.config, context.subject
        examples = await subject.examples(Path(config.file), config.max_tokens)
        if unlabelled := next((each for each in examples if each.expected is None), None):
            message = f"{config.file}, {unlabelled.location}, has no label."
            hint = "Give each example a field or column named label."
            raise ModelyardError(Code.INVALID_FILE, message, hint)
        outputs = await _answer_all(examples, subject)
        marks = "".join(
            "1" if _is_right(output, example, config.match) else "0"
            for example, output in zip(examples, outputs, strict=True)
        )
        labelled = [(example.input, example.expected) for example in examples]
        workload = workload_digest(labelled, config.match, config.max_tokens)
        now = Measurement(work=workload, value=marks.count("1") / len(marks), outputs=[marks])
        return Answers(examples, outputs, now)

    def judge(self, context: CheckContext[Accuracy, Answers], measurement: Answers) -> Evidence:
        config, (examples, outputs, now) = context.config, measurement
        baseline, marks = matching_baseline(context, now.work), now.outputs[0]
        minimum = max(config.min or 0, baseline.value - config.max_drop if baseline else 0)
        percent = format_against_limit(100 * now.value, 100 * minimum)
        summary = f"Accuracy {percent}% ({marks.count('1')} of {len(marks)})"
        summary += f"; the minimum is {100 * minimum:.4g}%." if minimum > 0 else "."
        evidence = self.unjudged(context, now, summary, has_limit=bool(config.min))
        evidence.limits = {"value": minimum} if minimum > 0 else {}
        if now.value < minimum - _ROUNDING:
            wrong = [index for index, mark in enumerate(marks) if mark == "0"]
            regressed = [n for n in wrong if baseline and baseline.outputs[0][n] == "1"]
            evidence.details["differences"] = differences = [
                f"At {examples[n].location}, the answer was {outputs[n]!r:.60} "
                f"and the label is {examples[n].expected!r:.60}."
                for n in (regressed or wrong)[:_MAX_DIFFERENCES]
            ]
            evidence.details["wrong"] = [
                _wrong_answer(examples[n], examples[n].expected or "", outputs[n])
                for n in (regressed or wrong)[:_MAX_SHOWN]
            ]
            evidence.verdict = Verdict.FAILED
            evidence.summary += f" {differences[0]}"
        return _fail_if_silent(evidence, outputs, context.subject.task)


async def _answer_all(examples: list[Example], subject: Subject) -> list[str]:
    """Send one request at a time, since batching can change an engine's arithmetic."""
    outputs = []
    for index, example in enumerate(examples):
        subject.progress(index / len(examples), example.location)
        outputs.append(await example.answer())
    return outputs


def _is_right(output: str, example: Example, rule: str) -> bool:
    return any(matches(output, each, rule) for each in example.acceptable(example.expected or ""))


def _fail_if_silent(evidence: Evidence, outputs: list[str], task: Task) -> Evidence:
    """Fail a generative model that says nothing, even if its baseline said nothing too."""
    if task in GENERATING and not any(output.strip() for output in outputs):
        evidence.verdict, evidence.summary = Verdict.FAILED, "Every reply is empty."
    return evidence


def _wrong_answer(example: Example, expected: str, output: str) -> list[str]:
    """Return the prompt, the reply and the note of a `SampleReply`."""
    prompt = abbreviated(example.input)
    texts = [
        prompt if isinstance(prompt, str) else json.dumps(prompt, ensure_ascii=False),
        output,
        f"At {example.location}, the expected answer is: {expected}",
    ]
    return [text[:_SHOWN_CHARACTERS].encode(errors="replace").decode() for text in texts]


def _describe_change(example: Example, expected: str, output: str) -> str:
    start = max(len(commonprefix([expected, output])) - 20, 0)  # noqa: RUF071
    before, after = (text[start : start + 60] for text in (expected, output))
    return f"At {example.location}, {before!r} became {after!r}."
