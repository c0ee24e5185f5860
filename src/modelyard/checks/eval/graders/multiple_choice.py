"""The grader that picks among a case's choices by their log likelihood."""

import sys
from collections.abc import Sequence
from typing import Any

from modelyard.checks.eval.graders.base import Decoding, Grader, Response
from modelyard.schemas.evals import EvalCase


class MultipleChoice(Grader):
    name, response_type = "multiple_choice", "log likelihoods"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> int:
        if len(case.choices) < 2 or not all(case.choices):
            raise ValueError("needs two or more `choices`, none of them empty")
        return choice_index(case)

    @classmethod
    async def respond(cls, endpoint: Any, case: EvalCase, decoding: Decoding) -> Response:
        totals = await endpoint.log_likelihoods(case.prompt, case.choices)
        totals = [max(total, -sys.float_info.max) for total in totals]  # JSON has no -inf.
        return Response(text=case.choices[totals.index(max(totals))], data=totals)

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        return bool(response.data.index(max(response.data)) == case.expected)


def choice_index(case: EvalCase) -> int:
    """Return the right choice, which a file gives by its index from 0, its text or its letter."""
    label, texts = str(case.expected).strip(), [choice.strip() for choice in case.choices]
    letters = [chr(ord("A") + index) for index in range(len(texts))]
    is_index = isinstance(case.expected, str) and label.isdecimal() and int(label) < len(texts)
    if is_index and label in texts and texts.index(label) != int(label):
        raise ValueError(f"has the label {label}, which may be an index or a choice's text")
    for names in (list(map(str, range(len(texts)))), texts, letters):
        if case.expected is not None and label in names:
            return names.index(label)
    raise ValueError(f"needs a `label` from 0 to {len(texts) - 1}, the index of the right one")
