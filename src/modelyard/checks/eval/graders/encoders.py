"""Graders of encoders: a classifier's label, a tagger's entities, and the order of documents."""

import math
from collections import Counter
from collections.abc import Sequence
from statistics import fmean
from typing import Any

import numpy as np

from modelyard.checks.eval.graders.base import (
    Decoding,
    Grader,
    Response,
    expected_json,
    expected_text,
)
from modelyard.checks.eval.graders.multiple_choice import choice_index
from modelyard.core.table_numbers import without_zero_fraction
from modelyard.schemas.evals import EvalCase
from modelyard.schemas.tasks import CLASSIFYING
from modelyard.serving.encoder import BaseEncoderEndpoint, EncoderEndpoint

_NDCG_DEPTH = 10


class Label(Grader):
    name, tasks, response_type = "label", CLASSIFYING, "label"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> str:
        _require_text(case)
        label = class_name(expected_text(case), labels)
        if labels and label.casefold() not in map(str.casefold, labels):
            raise ValueError(f"has the label {label!r:.60}, which is not one of the model's")
        return label

    @classmethod
    async def respond(cls, endpoint: BaseEncoderEndpoint, case: EvalCase, _: Decoding) -> Response:
        (scores,) = (await endpoint.read([str(case.prompt)])).items
        return Response(text=endpoint.encoding.labels[scores.argmax()])

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        return bool(response.text.casefold() == case.expected.casefold())

    @classmethod
    def metrics(cls, cases: Sequence[EvalCase], responses: Sequence[Response]) -> dict[str, float]:
        actual = [case.expected.casefold() for case in cases]
        predicted = [response.text.casefold() for response in responses]
        hits = Counter(a for a, b in zip(actual, predicted, strict=True) if a == b)
        totals = Counter(filter(None, actual + predicted))
        return {"macro_f1": fmean(2 * hits[label] / total for label, total in totals.items())}


def class_name(label: str, labels: Sequence[str]) -> str:
    """Return the class's name, where the file gives its index."""
    label = label if label in labels else without_zero_fraction(label)
    is_index = label.isdecimal() and label not in labels and int(label) < len(labels)
    return labels[int(label)] if is_index else label


class Entities(Grader):
    """A case's score is its F1. An entity counts only if its label and both offsets are right."""

    name, tasks, response_type = "entities", ("entities",), "entities"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> list[list[Any]]:
        _require_text(case)
        try:
            spans: Any = [[e["start"], e["end"], str(e["label"])] for e in expected_json(case)]
            is_valid = all(0 <= start < end <= len(case.prompt) for start, end, _ in spans)
        except (KeyError, TypeError):
            is_valid = False
        if not is_valid:
            raise ValueError("needs `entities`, each with a label, and a start and end in its text")
        return list(spans)

    @classmethod
    async def respond(cls, endpoint: EncoderEndpoint, case: EvalCase, _: Decoding) -> Response:
        (found,) = (await endpoint.entities([text := str(case.prompt)])).items
        spans = [[each["start"], each["end"], each["label"]] for each in found]
        return Response(text=format_entities(spans, text), data=spans)

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        return self.metrics([case], [response])["entity_f1"]

    @classmethod
    def metrics(cls, cases: Sequence[EvalCase], responses: Sequence[Response]) -> dict[str, float]:
        actual = {(n, *span) for n, case in enumerate(cases) for span in case.expected}
        found = {(n, *span) for n, each in enumerate(responses) for span in each.data or ()}
        total = len(actual) + len(found)
        return {"entity_f1": 2 * len(actual & found) / total if total else 1}


def format_entities(spans: Sequence[Sequence[Any]], text: str) -> str:
    ordered = sorted(spans, key=lambda span: span[0])
    return "; ".join(f"{label} {text[start:end]} at {start}" for start, end, label in ordered)


class Ranking(Grader):
    """A case's score is its nDCG@10. `label` is the best document's index, or each one's grade."""

    name, tasks, response_type = "ranking", ("rerank", "embed"), "ranking"

    @classmethod
    def read_expected(cls, case: EvalCase, labels: Sequence[str]) -> list[float]:
        _require_text(case)
        if len(case.choices) < 2:
            raise ValueError("needs a `query` and two or more `documents`")
        is_list = str(case.expected).lstrip().startswith("[")
        if not is_list:
            return [float(index == choice_index(case)) for index in range(len(case.choices))]
        grades = expected_json(case)
        is_valid = all(isinstance(g, int | float) and 0 <= g < math.inf for g in grades)
        if not (is_valid and len(grades) == len(case.choices) and any(grades)):
            raise ValueError("needs a relevance grade for each document, some of them above 0")
        return list(map(float, grades))

    @classmethod
    async def respond(cls, endpoint: EncoderEndpoint, case: EvalCase, _: Decoding) -> Response:
        if endpoint.encoding.task == "embed":
            query, *documents = (await endpoint.read([str(case.prompt), *case.choices])).items
            scores = [cosine_similarity(query, document) for document in documents]
        else:
            chat = [{"role": "user", "content": case.prompt}]
            scores = [float(each[0]) for each in (await endpoint.score(chat, case.choices)).items]
        return Response(text=str(scores.index(max(scores))), data=scores)

    async def grade(self, case: EvalCase, response: Response, other: Any) -> float:
        def gain(grades: list[float]) -> float:
            return sum(g / math.log2(rank + 2) for rank, g in enumerate(grades[:_NDCG_DEPTH]))

        return gain(_in_ranked_order(case, response)) / gain(sorted(case.expected, reverse=True))

    @classmethod
    def metrics(cls, cases: Sequence[EvalCase], responses: Sequence[Response]) -> dict[str, float]:
        ranked = map(_in_ranked_order, cases, responses)
        ranks = (next((n for n, grade in enumerate(each, 1) if grade), math.inf) for each in ranked)
        return {"mrr": fmean(1 / rank for rank in ranks)}


def cosine_similarity(a: Any, b: Any) -> float:
    return float(np.dot(a, b) / (np.linalg.norm(a) * np.linalg.norm(b) or 1))


def _in_ranked_order(case: EvalCase, response: Response) -> list[float]:
    """Return the grades from the highest score down. A tie puts the less relevant one first."""
    pairs = zip(response.data or (), case.expected, strict=False)
    return [grade for _, grade in sorted(pairs, key=lambda pair: (-pair[0], pair[1]))]


def _require_text(case: EvalCase) -> None:
    if not isinstance(case.prompt, str):
        raise ValueError("is a chat, and the model takes text")
