"""An eval's results: each case's replies and scores, and the evidence that summarizes them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from pydantic import BaseModel

from modelyard.checks.eval import decision
from modelyard.checks.eval.decision import Summary, format_points
from modelyard.checks.eval.graders import GRADERS
from modelyard.checks.eval.graders.base import Response
from modelyard.core.text import pluralize
from modelyard.schemas.checks import EvalCheck
from modelyard.schemas.evals import EvalCase, digest_in
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.images import abbreviated

RESULTS_CACHE = "EvalResults"
_FAILURE_HINT = "The report lists the worst cases. Save them all with --cases FILE."
_SHOWN_CASES, _SHOWN_CHARACTERS = 20, 2000


class EvalResults(BaseModel):
    """Every case of one eval, for download."""

    lines: list[dict[str, Any]]


@dataclass
class ScoredRelease:
    """One release's side of an eval."""

    name: str
    responses: list[list[Response]]
    scores: list[float]

    @property
    def errors(self) -> list[str]:
        return [each.error for of_case in self.responses for each in of_case if each.error]

    def columns(self, index: int, prefix: str = "") -> dict[str, Any]:
        replies = [f"(failed: {r.error})" if r.error else r.text for r in self.responses[index]]
        repeats = {f"{prefix}replies": replies} if len(replies) > 1 else {}
        return {f"{prefix}reply": replies[0], f"{prefix}score": self.scores[index]} | repeats


@dataclass
class EvalMeasurement:
    file: str
    cases: list[EvalCase]
    release: ScoredRelease
    baseline: ScoredRelease | None
    compared_with: str | None  # The live release, even if it could not be scored.
    warnings: list[str]
    results_id: str | None = None
    lines: list[dict[str, Any]] = field(init=False)
    overall: Summary = field(init=False)
    slices: dict[str, Summary] = field(init=False)

    def __post_init__(self) -> None:
        """Run the statistics, which can take seconds on a large file."""
        scores = np.array(self.release.scores)
        baseline = np.array(self.baseline.scores) if self.baseline else None
        self.overall = decision.summarize(scores, baseline)
        self.slices = decision.summarize_slices([c.tags for c in self.cases], scores, baseline)
        self.lines = [
            case.model_dump(exclude_defaults=True, exclude={"other"})
            | {"prompt": abbreviated(case.prompt)}
            | self.release.columns(index)
            | (self.baseline.columns(index, "baseline_") if self.baseline else {})
            for index, case in enumerate(self.cases)
        ]


def to_evidence(result: EvalMeasurement, config: EvalCheck) -> Evidence:
    overall, max_drop = result.overall, decision.max_drop_of(config)
    failure = decision.find_failure(overall, result.slices, config)
    has_slice_minimum = any(each.min_score for each in (config.slices or {}).values())
    has_limit = bool(result.baseline or config.min_score or has_slice_minimum)
    summary = f"The eval score is {overall.score.mean:.1%} on {pluralize(overall.cases, 'case')}"
    if result.baseline and overall.baseline:
        summary += f", against {overall.baseline.mean:.1%} for {result.baseline.name}"
    limits = {"min_score": config.min_score, "max_drop": max_drop if result.baseline else None}
    evidence = Evidence(
        verdict=Verdict.FAILED if failure else Verdict.PASSED if has_limit else Verdict.MEASURED,
        summary=failure or f"{summary}.",
        hint=_FAILURE_HINT if failure else "",
        metrics=_metrics(overall) | _file_metrics(result),
        limits={name: value for name, value in limits.items() if value is not None},
        warnings=[*result.warnings, *_warnings(result, config)],
        details={
            "file": result.file,
            "file_digest": digest_in(config.file or ""),
            "results": result.results_id,
            "release": result.release.name,
            "compared_with": result.compared_with,
            "model_judged": any(GRADERS[str(c.grader)].is_model_judged for c in result.cases),
            "slices": {tag: _metrics(each) | _test(each) for tag, each in result.slices.items()},
            "worst": _worst(result.lines),
            **_test(overall),
        },
    )
    if test := overall.difference:
        evidence.details["detectable_drop"] = test.detectable_drop(overall.cases)
        evidence.details["cases_needed"] = test.cases_to_detect(max_drop) if max_drop else None
    return evidence


def shown_case(line: dict[str, Any]) -> dict[str, Any]:
    """Return a line of the results as short texts and scores, for a person to read."""
    prompt, expected = line["prompt"], line.get("expected")
    if "choices" in line and isinstance(expected, int):
        expected = line["choices"][expected]
    texts: dict[str, Any] = {
        "prompt": prompt if isinstance(prompt, str) else prompt[-1].get("content"),
        "expected": expected[0] if isinstance(expected, list) and len(expected) == 1 else expected,
        **{key: line[key] for key in ("reply", "baseline_reply") if key in line},
    }
    numbers = {k: line[k] for k in ("line", "id", "score", "baseline_score") if k in line}
    shown = {key: "" if text is None else str(text) for key, text in texts.items()}
    return numbers | {key: text[:_SHOWN_CHARACTERS] for key, text in shown.items()}


def _metrics(summary: Summary) -> dict[str, float]:
    names = "score", "score_low", "score_high"
    metrics = {"cases": summary.cases, **dict(zip(names, summary.score, strict=True))}
    if summary.baseline and (test := summary.difference):
        names = "difference", "difference_low", "difference_high"
        metrics["baseline_score"] = summary.baseline.mean
        metrics |= dict(zip(names, test.interval, strict=True))
        metrics |= {"improved": test.improved, "regressed": test.regressed}
    return metrics


def _test(summary: Summary) -> dict[str, float]:
    if not (summary.baseline and summary.difference):
        return {}
    _, low, high = summary.baseline
    return {"baseline_low": low, "baseline_high": high, "p_value": summary.difference.p_value}


def _file_metrics(result: EvalMeasurement) -> dict[str, float]:
    """Return metrics such as macro F1. Only encoders have them, and those have one grader each."""
    grader, metrics = GRADERS[str(result.cases[0].grader)], dict[str, float]()
    for prefix, side in (("", result.release), ("baseline_", result.baseline)):
        found = grader.metrics(result.cases, [each[0] for each in side.responses]) if side else {}
        metrics |= {prefix + name: value for name, value in found.items()}
    return metrics


def _warnings(result: EvalMeasurement, config: EvalCheck) -> list[str]:
    warnings, max_drop = [], decision.max_drop_of(config)
    for side in filter(None, (result.release, result.baseline)):
        if errors := side.errors:
            failed = pluralize(len(errors), "eval request")
            warnings.append(f"{failed} to {side.name} failed, and scored 0. {errors[0]}")
    overall = result.overall
    if overall.dropped_by_more_than(max_drop) and not overall.dropped_significantly:
        warnings.append(
            f"The eval score fell by over {format_points(max_drop)}, but with so few cases that "
            "could be chance. Add cases, or set checks.eval.strict to fail it."
        )
    warnings += [
        f"The slice {tag} is significantly worse: {decision.describe_change(*each.difference[:3])}."
        for tag, each in result.slices.items()
        if each.difference and each.dropped_significantly and tag not in (config.slices or {})
    ][:5]
    return warnings


def _worst(lines: Sequence[dict[str, Any]]) -> list[dict[str, Any]]:
    """Return the cases that regressed most, or without a baseline those that scored lowest."""

    def loss(line: dict[str, Any]) -> float:
        return float(line.get("baseline_score", 1) - line["score"])

    worst = sorted((line for line in lines if loss(line) > 0), key=loss, reverse=True)
    return list(map(shown_case, worst[:_SHOWN_CASES]))
