"""The conclusion that a page leads with: whether one release is better than another."""

from collections.abc import Iterator
from typing import NamedTuple

from modelyard.checks.eval.decision import describe_change
from modelyard.checks.eval.statistics import ALPHA
from modelyard.checks.side_by_side import SideBySide
from modelyard.schemas.arena import VoteCounts
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.release import Release


class EvalChange(NamedTuple):
    file: str
    interval: tuple[float, float, float]  # The mean difference, and its lower and upper bounds.
    improved: int
    regressed: int
    p_value: float  # Of a drop.


class Conclusion(NamedTuple):
    tone: str
    headline: str
    reasons: list[str]


def conclude(
    baseline: Release, candidate: Release, votes: VoteCounts, change: EvalChange | None = None
) -> Conclusion:
    """Only an eval or a collapse decides. Without `change`, use the candidate's own eval."""
    ours, theirs = candidate.id, baseline.id
    reasons, sanity = [], _compared_with(baseline, candidate.checks.get("sanity"))
    tone, headline = "", f"No eval compares {ours} with {theirs}."
    if change := change or _own_change(_compared_with(baseline, candidate.checks.get("eval"))):
        _, low, high = change.interval
        if high < 0 or change.p_value <= ALPHA:
            tone, headline = "bad", f"{ours} scores lower than {theirs}."
        elif low > 0:
            tone, headline = "good", f"{ours} scores higher than {theirs}."
        else:
            headline = f"The eval shows no clear difference between {ours} and {theirs}."
        reasons.append(f"On {change.file}: {describe_change(*change[1:4])}.")
    if sanity:
        reasons.append(sanity.summary)
        if sanity.verdict is Verdict.FAILED:
            tone, headline = "bad", f"{ours} looks broken beside {theirs}."
    if votes != VoteCounts():
        reasons.append(f"In blind votes against {theirs}, it has {votes}.")
    return Conclusion(tone, headline, [*reasons, *_clear_changes(SideBySide(baseline, candidate))])


def _compared_with(baseline: Release, evidence: Evidence | None) -> Evidence | None:
    return evidence if evidence and evidence.details.get("compared_with") == baseline.id else None


def _own_change(evidence: Evidence | None) -> EvalChange | None:
    if not (evidence and "difference" in (m := evidence.metrics)):
        return None
    interval, details = (
        (m["difference"], m["difference_low"], m["difference_high"]),
        evidence.details,
    )
    counts = int(m["improved"]), int(m["regressed"])
    return EvalChange(details["file"], interval, *counts, details["p_value"])


def _clear_changes(sides: SideBySide) -> Iterator[str]:
    checks = (pair for pair in sides.checks() if pair.check.name != "eval")
    metrics = [*(metric for pair in checks for metric in pair.metrics), *sides.resources()]
    for finding in ("better", "worse"):
        if found := [f"{m.label} ({m.difference})" for m in metrics if m.finding == finding]:
            yield f"{finding.capitalize()}: {'; '.join(found)}."
