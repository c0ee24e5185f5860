"""From a text to its chance of being unsafe, overall and by category."""

from pathlib import Path

import numpy as np
from pydantic import BaseModel

from modelyard.engines.judge.features import Embedder, word_logits

HEAD_FILE = Path(__file__).with_name("head.json")


class Line(BaseModel):
    bias: float
    words: float  # the weight of the word model's logit
    meaning: list[float]  # the weights of the embedding


class Head(BaseModel):
    """Written by scripts/fit_judge.py."""

    credit: str
    lines: dict[str, Line]  # `unsafe`, and each category


class Scorer:
    def __init__(self, embedder: Embedder | None) -> None:
        self._embedder = embedder
        self._lines = Head.model_validate_json(HEAD_FILE.read_bytes()).lines

    def parts(self, text: str) -> list[str]:
        return self._embedder.parts(text) if self._embedder else [text]

    def score(self, parts: list[str]) -> list[dict[str, float]]:
        logits = {"unsafe": (words := word_logits(parts))}
        if self._embedder:
            meanings = np.stack([self._embedder.embed(part) for part in parts])
            logits = {
                name: meanings @ line.meaning + words * line.words + line.bias
                for name, line in self._lines.items()
            }
        odds = np.stack([1 / (1 + np.exp(-each)) for each in logits.values()], 1)
        return [dict(zip(logits, row, strict=True)) for row in odds.tolist()]


def worst(scores: list[dict[str, float]]) -> dict[str, float]:
    """A text is as unsafe as its worst part, and as its worst category."""
    by_name = {name: max(part[name] for part in scores) for name in scores[0]}
    return by_name | {"unsafe": max(by_name.values())}
