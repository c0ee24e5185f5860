"""Two releases' results on the same eval cases, from evals that have already run."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
from sqlalchemy import select
from sqlalchemy.orm import Session

from modelyard.checks.eval import decision
from modelyard.checks.eval.decision import Summary
from modelyard.checks.eval.graders import GRADERS
from modelyard.checks.eval.results import RESULTS_CACHE, EvalResults
from modelyard.schemas.evidence import Evidence
from modelyard.storage import result_cache
from modelyard.storage.tables.evals import EvalRunRow
from modelyard.storage.tables.releases import ReleaseRow

CaseLine = dict[str, Any]

_LIMIT_KEYS = {"min_score", "max_drop", "strict", "slices"}  # These do not affect a case's score.
_SIDE_KEYS = ("reply", "score")


class PairedEval(NamedTuple):
    file: str
    is_model_judged: bool
    lines: list[CaseLine]  # Each has a `score` and a `reply`, and both again as `baseline_...`.

    def summarize(self) -> tuple[Summary, dict[str, Summary]]:
        """Return the overall result, and each tag's, worst first. A large file takes seconds."""
        scores, baseline = (
            np.array([line[key] for line in self.lines]) for key in ("score", "baseline_score")
        )
        tags = [line.get("tags", []) for line in self.lines]
        slices = decision.summarize_slices(tags, scores, baseline).items()
        worst_first = sorted(slices, key=lambda pair: pair[1].difference or ())
        return decision.summarize(scores, baseline), dict(worst_first)

    def cases(self, tag: str = "") -> list[CaseLine]:
        """Return the regressions, then the improvements, then the rest, lowest score first."""

        def order(line: CaseLine) -> tuple[bool, float, float]:
            change = line["score"] - line["baseline_score"]
            return not change, change, line["score"]

        return sorted((x for x in self.lines if not tag or tag in x.get("tags", ())), key=order)


def find_paired_eval(
    session: Session, baseline: ReleaseRow, candidate: ReleaseRow
) -> PairedEval | None:
    """Prefer an eval that compared these two. Otherwise join their own, if they have the same."""
    own = [_own_eval(row) for row in (baseline, candidate)]
    refs = {baseline.ref, candidate.ref}
    for evidence in (*filter(None, reversed(own)), *_later_evals(session, refs)):
        details = evidence.details
        is_of_pair = {details["release"], details["compared_with"]} == refs
        if is_of_pair and "difference" in evidence.metrics and (lines := _lines(session, evidence)):
            if details["release"] == baseline.ref:
                lines = [_join(line, line, ours="baseline_") for line in lines]
            return PairedEval(details["file"], details["model_judged"], lines)

    configs = [row.checks.eval.model_dump(exclude=_LIMIT_KEYS) for row in (baseline, candidate)]
    if not (own[0] and own[1] and configs[0] == configs[1]):
        return None
    theirs = {line["line"]: line for line in _lines(session, own[0])}
    lines = [
        _join(theirs[line["line"]], line)
        for line in _lines(session, own[1])
        # A pairwise score is relative to whichever release was live at the time.
        if line["line"] in theirs and not GRADERS[line["grader"]].is_pairwise
    ]
    details = own[1].details
    return PairedEval(details["file"], details["model_judged"], lines) if lines else None


def _own_eval(row: ReleaseRow) -> Evidence | None:
    found = (each.evidence for each in row.evidence if each.name == "eval")
    return next((evidence for evidence in found if evidence.metrics), None)


def _later_evals(session: Session, refs: set[str]) -> Iterator[Evidence]:
    """Yield the evidence from `modelyard eval --against` for these two, newest first."""
    query = select(EvalRunRow.evidence).order_by(EvalRunRow.id.desc())
    of_pair = query.where(EvalRunRow.release.in_(refs), EvalRunRow.against.in_(refs))
    return (
        evidence for evidence in session.scalars(of_pair).all() if evidence and evidence.metrics
    )


def _lines(session: Session, evidence: Evidence) -> list[CaseLine]:
    found = result_cache.get(session, RESULTS_CACHE, evidence.details["results"] or "", EvalResults)
    return found.lines if found else []


def _join(baseline: CaseLine, candidate: CaseLine, ours: str = "") -> CaseLine:
    """Return the case with both results. `ours` is the prefix of the candidate's columns."""
    joined = {key: candidate[ours + key] for key in _SIDE_KEYS}
    return candidate | joined | {f"baseline_{key}": baseline[key] for key in _SIDE_KEYS}
