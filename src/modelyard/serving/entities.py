"""From each token's scores to entities. A word takes the label of its first token."""

from collections.abc import Iterator, Sequence
from itertools import groupby
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from modelyard.serving.rows import Split

_OPENING, _CLOSING = "BSU", "ELSU"  # in the BIO, BIOES and BILOU schemes


class _Word(NamedTuple):
    start: int
    end: int
    mark: str
    label: str
    score: float


def entities_in(
    text: str, split: Split, scores: NDArray[np.float32], labels: Sequence[str]
) -> list[dict[str, Any]]:
    runs: list[list[_Word]] = []
    for word in _words(split, scores, labels):
        last = runs[-1][-1] if runs else None
        if not last or last.label != word.label or word.mark in _OPENING or last.mark in _CLOSING:
            runs.append([])
        runs[-1].append(word)
    found = []
    for run in (run for run in runs if run[0].label != "O"):
        spanned = text[run[0].start : run[-1].end]  # some tokenizers count the space before a word
        start = run[0].start + len(spanned) - len(spanned.lstrip())
        if spanned := spanned.strip():
            score = sum(word.score for word in run) / len(run)
            place = {"start": start, "end": start + len(spanned)}
            found.append({"label": run[0].label, "text": spanned, **place, "score": score})
    return found


def _words(split: Split, scores: NDArray[np.float32], labels: Sequence[str]) -> Iterator[_Word]:
    best, sure = scores.argmax(1).tolist(), scores.max(1).tolist()
    for _, places in groupby(range(len(split.words)), split.words.__getitem__):
        first, *rest = places
        mark, dash, label = labels[best[first]].partition("-")
        if not dash or len(mark) != 1:
            mark, label = "I", labels[best[first]]
        end = split.offsets[rest[-1] if rest else first][1]
        yield _Word(split.offsets[first][0], end, mark, label, sure[first])
