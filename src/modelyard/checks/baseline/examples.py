"""Reads a suite's labelled file as examples, which the eval's graders put to the model."""

from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, NamedTuple

from modelyard.checks.eval.graders import GRADERS
from modelyard.checks.eval.graders.base import Decoding, Grader
from modelyard.checks.eval.graders.encoders import Entities, class_name, format_entities
from modelyard.client.datasets import read_dataset
from modelyard.client.datasets.rows import DatasetRow
from modelyard.client.eval_files import basic_case
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.record_files import invalid
from modelyard.schemas.evals import EvalCase
from modelyard.schemas.images import INPUT_HINT, input_mismatch
from modelyard.schemas.tasks import CLASSIFYING, GENERATING
from modelyard.serving.encoder import BaseEncoderEndpoint
from modelyard.serving.endpoint import Endpoint
from modelyard.serving.text_endpoint import TextEndpoint

MAX_EXAMPLES = 10_000


class Example(NamedTuple):
    location: str  # Its line or row in the file.
    input: Any  # This identifies it in a baseline.
    expected: str | None
    answer: Callable[[], Awaitable[str]]  # This calls the model.
    alternatives: Sequence[str] = ()  # Where `expected` spells a list, each item is also right.

    def acceptable(self, expected: str) -> list[str]:
        return [expected, *self.alternatives]


def read_examples(model: Endpoint, file: Path, max_tokens: int) -> list[Example]:
    assert isinstance(model, TextEndpoint | BaseEncoderEndpoint)
    examples = [
        _example(model, row, max_tokens) for row in islice(read_dataset(file), MAX_EXAMPLES + 1)
    ]
    if not 0 < len(examples) <= MAX_EXAMPLES:
        raise invalid(
            f"{file} has {'too many' if examples else 'no'} examples.",
            f"Give from 1 to {MAX_EXAMPLES:,}.",
        )
    return examples


def _example(
    model: TextEndpoint | BaseEncoderEndpoint, row: DatasetRow, max_tokens: int
) -> Example:
    case = basic_case(row)
    task = model.task if isinstance(model, TextEndpoint) else model.encoding.task
    if problem := input_mismatch(case.prompt, task):
        raise row.error(problem, INPUT_HINT)
    listed = case.expected if isinstance(case.expected, list) and task != "entities" else []
    if listed and task not in GENERATING:
        hint = "Give one, or grade the file with `modelyard eval`."
        raise row.error("has a list of labels, and a suite compares the output with one", hint)
    input: Any = case.prompt
    expected = None if case.expected is None else str(case.expected)
    if task == "embed":
        message = "An embedding model has no answers to compare."
        raise ModelyardError(Code.UNSUPPORTED, message, "Use the fidelity check, or an eval.")
    if task == "rerank":
        if not case.choices:
            hint = "Give both, with the index of the best document as the label."
            raise row.error("lacks a query or its documents", hint)
        input = case.prompt, case.choices
    elif task not in GENERATING and not case.choices:
        input = row.text_prompt()
    if task in CLASSIFYING and expected and isinstance(model, BaseEncoderEndpoint):
        expected = class_name(expected, model.encoding.labels)
    elif task == "entities" and expected:
        try:
            expected = format_entities(Entities.read_expected(case, ()), input)
        except ValueError as error:
            raise row.error(str(error), "Fix that line.") from None
    grader = next(each for each in GRADERS.values() if task in each.tasks)
    answer = partial(_answer, grader, model, case, max_tokens)
    return Example(f"line {case.line}", input, expected, answer, list(map(str, listed)))


async def _answer(grader: type[Grader], model: Endpoint, case: EvalCase, max_tokens: int) -> str:
    return (await grader.respond(model, case, Decoding(max_tokens))).text
