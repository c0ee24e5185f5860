"""The eval check: its policy rules, its validation, its run and its presentation."""

import asyncio
from collections.abc import Iterator, Mapping
from typing import Any

from modelyard.checks.base import Check, CheckContext, Skip, require_policy
from modelyard.checks.catalog import Catalog, ServedModel
from modelyard.checks.eval.decision import describe_change, format_points
from modelyard.checks.eval.graders import GRADERS, resolve_cases
from modelyard.checks.eval.results import (
    RESULTS_CACHE,
    EvalMeasurement,
    EvalResults,
    ScoredRelease,
    to_evidence,
)
from modelyard.checks.eval.scoring import (
    Responses,
    collect_responses,
    grade_responses,
    open_graders,
)
from modelyard.checks.presentation import (
    Bar,
    BarChart,
    KeyMetric,
    ReportRow,
    SampleReply,
    Samples,
    Table,
)
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.settings import Settings
from modelyard.core.text import did_you_mean, pluralize
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_MAX_DROP, EvalCheck, EvalKeys, is_url
from modelyard.schemas.evals import MAX_TAGS, EvalCase
from modelyard.schemas.evidence import Evidence
from modelyard.schemas.tasks import ALL_TASKS

Context = CheckContext[EvalCheck, EvalMeasurement]

_METRIC_NAMES = {"macro_f1": "macro F1", "entity_f1": "entity F1", "mrr": "mean reciprocal rank"}
_CHARTED_SLICES = 12


class Eval(Check[EvalCheck, EvalMeasurement]):
    name, config_type, limit_type = "eval", EvalCheck, EvalKeys
    description = (
        "The score on your own cases. Both releases answer the same cases, so the interval of the "
        "paired difference is narrower than those of the two scores. A point is a percentage point."
    )
    tasks = ALL_TASKS  # A task that no grader takes is refused, so it cannot evade a policy's eval.

    def tighten(self, config: EvalCheck, limit: EvalKeys) -> EvalCheck:
        """A spec may tighten the limits. If the policy has a file, it can change nothing else."""
        policy, own = (dict(each) for each in (limit, config))
        if limit == EvalKeys():
            return config
        require_policy(config.enabled, "eval.enabled", "true")
        if limit.max_drop is None:
            policy["max_drop"] = DEFAULT_MAX_DROP
        if limit.whole_replies is None:
            policy["whole_replies"] = True
        for key, required in policy.items():
            if own[key] is None:
                own[key] = required
            elif key in ("min_score", "strict", "whole_replies"):
                require_policy(own[key] >= (required or 0), f"eval.{key}", _at_least(required))
            elif key == "max_drop":
                is_within = required is None or own[key] <= required
                require_policy(is_within, "eval.max_drop", f"{required} or less")
            elif required is not None or (limit.file and key != "slices"):
                require_policy(own[key] == required, f"eval.{key}", "left as the policy has it")
        require_policy(bool(own["file"]), "eval.file", "set")
        return EvalCheck(**own)

    def needs_admin(self, config: EvalCheck) -> bool:
        """The server would run the function, or send its own key to the judge's URL."""
        return bool(config.function) or is_url(config.judge)

    async def validate_references(
        self, config: EvalCheck, inputs: Inputs, catalog: Catalog, settings: Settings
    ) -> None:
        given = list(config.model_dump(exclude_defaults=True, exclude={"enabled"}))
        if given and not config.file:
            message = f"'checks.eval.{given[0]}' is set, but there is no eval file."
            raise ModelyardError(Code.INVALID_SPEC, message, "Give one with --eval FILE.")
        if not config.file:
            return
        _, cases = await _load_cases(config, inputs, catalog)
        async with open_graders(cases, config, catalog, settings) as graders:
            used = {key for each in graders.values() for key in each.grader.keys}
        for name, grader in GRADERS.items():
            if unused := [key for key in given if key in grader.keys and key not in used]:
                message = f"'checks.eval.{unused[0]}' is set, but no case's grader uses it."
                raise ModelyardError(Code.INVALID_SPEC, message, f"Set the grader to {name}.")
        tags = {tag for case in cases for tag in case.tags}
        if len(tags) > MAX_TAGS:
            message = f"The eval file has {len(tags):,} tags, and the limit is {MAX_TAGS:,}."
            raise ModelyardError(Code.TOO_LARGE, message, "Put what is unique to a case in `id`.")
        if unknown := sorted((config.slices or {}).keys() - tags):
            message = f"'checks.eval.slices' names the tag {unknown[0]:.100}, which no case has."
            hint = f"{did_you_mean(unknown[0], tags)}Tag some cases with it, or remove its limit."
            raise ModelyardError(Code.INVALID_SPEC, message, hint)

    def skip_reason(self, context: Context) -> Skip | None:
        return None if context.config.file else Skip("no eval file was given")

    async def measure_baseline(self, context: Context) -> None:
        subject, config = context.subject, context.config
        if (live := await subject.catalog.baseline()) and live.can_replace(subject.task):
            _, cases = await _load_cases(config, subject.inputs, subject.catalog)
            await _baseline_responses(context, live, cases)

    async def measure(self, context: Context) -> EvalMeasurement:
        subject, config, warnings = context.subject, context.config, []
        file, cases = await _load_cases(config, subject.inputs, subject.catalog)
        model = await subject.as_served_model()
        baseline = live = await subject.catalog.baseline()
        if live and not live.can_replace(subject.task):
            warnings.append(f"The eval was not run on {live.name}, whose task is {live.task}.")
            baseline = None
        theirs = await _baseline_responses(context, baseline, cases) if baseline else None
        if baseline and theirs and (errors := _mostly_rejected(theirs)):
            warnings.append(f"The eval was not compared with {baseline.name}. {errors[0]}")
            baseline = theirs = None
        if live and not baseline and config.strict:
            hint = "Turn strict off, or release it under a new name."
            raise ModelyardError(Code.CONFLICT, f"{warnings[0]} A strict eval needs that.", hint)
        if not baseline:
            cases = _without_pairwise(cases, warnings)

        async with open_graders(cases, config, subject.catalog, subject.settings) as graders:
            ours = await collect_responses(subject, model, cases, config)
            if all(response.error or response.is_empty for of_case in ours for response in of_case):
                cause = ours[0][0].error or "The replies are empty."
                if ours[0][0].has_reasoning:
                    cause = "The replies end while reasoning, so max_tokens may be too low."
                message = f"No request of the eval got a reply. {cause}"
                raise ModelyardError(Code.ENGINE_FAILED, message, "Fix that, and run it again.")
            scores = await grade_responses(subject, graders, cases, ours, theirs)
            release, other = ScoredRelease(model.name, ours, scores), None
            if baseline and theirs:
                # The baseline gets the other half of each pairwise verdict, without a new call.
                single = [n for n, case in enumerate(cases) if not _is_pairwise(case)]
                subset = [cases[n] for n in single], [theirs[n] for n in single]
                graded = await grade_responses(subject, graders, *subset, None)
                by_index = dict(zip(single, graded, strict=True))
                scores = [by_index.get(n, 1 - score) for n, score in enumerate(scores)]
                other = ScoredRelease(baseline.name, theirs, scores)

        parts = file, cases, release, other, live.name if live else None, warnings
        result = await asyncio.to_thread(EvalMeasurement, *parts)
        if subject.cache:
            result.results_id = await asyncio.to_thread(digest_of, result.lines)
            stored = EvalResults.model_construct(lines=result.lines)
            await subject.cache.put(RESULTS_CACHE, result.results_id, stored)
        return result

    def judge(self, context: Context, measurement: EvalMeasurement) -> Evidence:
        return to_evidence(measurement, context.config)

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        m, details, limits = evidence.metrics, evidence.details, evidence.limits
        cases = pluralize(int(m["cases"]), "case")
        judged = ", model-judged" if details["model_judged"] else ""
        minimum = f"{100 * limits['min_score']:.4g}%" if "min_score" in limits else "none"
        yield ReportRow(f"{_score(m)} on {cases} of {details['file']}{judged}", minimum)
        if "difference" in m:
            interval = f"{details['baseline_low']:.1%} to {details['baseline_high']:.1%}"
            yield ReportRow(
                f"{m['baseline_score']:.1%} ({interval}) for {details['compared_with']}"
            )
            yield ReportRow(_change(m), f"-{format_points(limits['max_drop'])}")
            power = f"these cases can detect a drop of {format_points(details['detectable_drop'])}"
            if (needed := details["cases_needed"]) and needed > m["cases"]:
                power += f"; {format_points(limits['max_drop'])} would take about {needed:,}"
            yield ReportRow(power)
        for key in _METRIC_NAMES.keys() & m:
            before = f", against {m[f'baseline_{key}']:.3f}" if f"baseline_{key}" in m else ""
            yield ReportRow(f"{_METRIC_NAMES[key]} {m[key]:.3f}{before}")

    def charts(self, evidence: Evidence, others: Mapping[str, Evidence]) -> Iterator[BarChart]:
        def bar(label: str, m: Mapping[str, float], tone: str = "") -> Bar:
            return Bar(
                label, f"{m['score']:.1%}", m["score"], m["score_low"], m["score_high"], tone
            )

        m, details = evidence.metrics, evidence.details
        bars = [bar("All cases", m, evidence.verdict)]
        if (score := m.get("baseline_score")) is not None:
            interval = details["baseline_low"], details["baseline_high"]
            label = f"All cases, on {details['compared_with']}"
            bars.append(Bar(label, f"{score:.1%}", score, *interval, "quiet"))
        bars += [bar(tag, each) for tag, each in _worst_slices_first(evidence)[:_CHARTED_SLICES]]
        note = "Scores with 95% intervals." + (" Slices follow." if details["slices"] else "")
        yield BarChart("Eval", bars, evidence.limits.get("min_score"), note)

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        m = evidence.metrics
        interval = m["score_low"], m["score_high"]
        yield KeyMetric("Eval score", m["score"], "{:.1%}", "higher", interval)
        for key in (key for key in _METRIC_NAMES if key in m):
            yield KeyMetric(f"Eval {_METRIC_NAMES[key]}", m[key], "{:.3f}", "higher")

    def describe_workload(self, evidence: Evidence) -> str:
        cases, digest = int(evidence.metrics["cases"]), evidence.details.get("file_digest")
        version = f" (digest {digest[:8]})" if digest else ""
        return f"{pluralize(cases, 'case')} of {evidence.details['file']}{version}"

    def table(self, evidence: Evidence) -> Table | None:
        header = ["eval slice", "cases", "score"]
        header += ["change", "adjusted p"] if "difference" in evidence.metrics else []
        rows = [
            [tag, f"{m['cases']:,}", _score(m)]
            + ([_change(m), f"{m['p_value']:.2g}"] if "difference" in m else [])
            for tag, m in _worst_slices_first(evidence)
        ]
        return Table(header, rows) if rows else None

    def samples(self, evidence: Evidence) -> Samples:
        details, is_paired = evidence.details, "difference" in evidence.metrics
        replies = [
            SampleReply(
                case["prompt"],
                case["reply"],
                f"Line {case['line']}"
                + (f" expects {case['expected']!r:.200}" if case["expected"] else ""),
                case.get("baseline_reply"),
            )
            for case in details["worst"]
        ]
        return Samples(
            "The eval cases that regressed" if is_paired else "The eval cases that scored lowest",
            replies,
            (details["release"], details["compared_with"]),
            details["results"] and f"/api/eval-results/{details['results']}",
        )

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("score"), "score"

    def headline_limit(self, evidence: Evidence) -> float | None:
        return evidence.limits.get("min_score")


async def _load_cases(
    config: EvalCheck, inputs: Inputs, catalog: Catalog
) -> tuple[str, list[EvalCase]]:
    file = await catalog.eval_file(config.file or "")
    labels = inputs.encoding.labels if inputs.encoding else ()
    return file.name, await asyncio.to_thread(
        resolve_cases, file, config.grader, inputs.task, labels
    )


async def _baseline_responses(
    context: Context, model: ServedModel, cases: list[EvalCase]
) -> Responses:
    """Return the baseline's responses. An outage must not lower the score to be matched."""
    responses = await collect_responses(context.subject, model, cases, context.config)
    if failed := next((r for of_case in responses for r in of_case if r.is_transient), None):
        message = f"The eval could not be run on {model.name}, to compare with it. {failed.error}"
        raise ModelyardError(Code.UNAVAILABLE, message, "Retry once that release is serving.")
    return responses


def _mostly_rejected(responses: Responses) -> list[str]:
    """Return the errors if most requests were rejected, which any release would beat."""
    errors = [of_case[0].error for of_case in responses if of_case[0].error]
    return errors if 2 * len(errors) > len(responses) else []


def _is_pairwise(case: EvalCase) -> bool:
    return GRADERS[str(case.grader)].is_pairwise


def _without_pairwise(cases: list[EvalCase], warnings: list[str]) -> list[EvalCase]:
    others = [case for case in cases if not _is_pairwise(case)]
    if not others:
        message = "Every case of the eval is pairwise, and there is no release to compare with."
        raise ModelyardError(Code.INVALID_SPEC, message, "Release one first, or use --against.")
    if left_out := len(cases) - len(others):
        warnings.append(
            f"With nothing to compare, {pluralize(left_out, 'pairwise case')} did not run."
        )
    return others


def _at_least(required: Any) -> str:
    return "true" if required is True else f"{required} or more"


def _worst_slices_first(evidence: Evidence) -> list[tuple[str, dict[str, float]]]:
    slices = evidence.details["slices"].items()
    return sorted(slices, key=lambda pair: (pair[1].get("difference", 0), pair[1]["score"]))


def _score(m: Mapping[str, float]) -> str:
    return f"{m['score']:.1%} ({m['score_low']:.1%} to {m['score_high']:.1%})"


def _change(m: Mapping[str, float]) -> str:
    interval = m["difference"], m["difference_low"], m["difference_high"]
    return describe_change(interval, int(m["improved"]), int(m["regressed"]))
