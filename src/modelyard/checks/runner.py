"""The one way to run a check, for a release, `modelyard check` and a suite alike."""

import math
from contextlib import nullcontext
from functools import partial
from typing import Any, NamedTuple

from pydantic import BaseModel

from modelyard.checks import registry
from modelyard.checks.base import AnyCheck, CheckContext, Skip
from modelyard.checks.subject import Subject
from modelyard.core.errors import Code, ModelyardError
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.regression import Measurement


class CheckOutcome(NamedTuple):
    check: AnyCheck
    evidence: Evidence
    measurement: Any = None  # None if the check was skipped.
    was_cached: bool = False


def resolve(name: str, subject: Subject) -> AnyCheck | Skip:
    """Return the check of this name that applies to the subject, or why none does."""
    found = subject.overrides.get(name) or registry.find(name, subject.task)
    return found or Skip(f"it does not apply to the task {subject.task}")


def skip_reason(check: AnyCheck, context: CheckContext[Any, Any]) -> Skip | None:
    """Return why the check will not run, if it is turned off or has nothing to measure."""
    if not getattr(context.config, "enabled", True):
        return Skip("the spec turns it off")
    return check.skip_reason(context)


def require_used_keys(name: str, subject: Subject, tables: BaseModel) -> None:
    """Raise if the check would ignore a key of its table. `tables` must precede any policy."""
    if isinstance(check := resolve(name, subject), Skip):
        return
    for key in check.config_in(tables).model_dump(exclude_defaults=True):
        if key in check.unused_keys:
            message = f"'{name}.{key}' does not apply to this kind of model."
            raise ModelyardError(Code.INVALID_SPEC, message, "Leave it out.")


async def run_check(
    name: str,
    subject: Subject,
    tables: BaseModel,
    baseline: Measurement | None = None,
    *,
    is_accepting: bool = False,
) -> CheckOutcome:
    """Run a check with its config from `tables`, which is a spec's `checks` or a suite's case.

    A check that cannot measure raises a `ModelyardError`, which `error_evidence` records.
    """
    if isinstance(check := resolve(name, subject), Skip):
        return _skipped(registry.named(name), check)
    context = CheckContext[Any, Any](subject, check.config_in(tables), baseline, is_accepting)
    if skip := skip_reason(check, context):
        return _skipped(check, skip)

    if subject.cache and check.cached_as:
        cache_name, model = check.cached_as
        key = await check.cache_key(context)
        context.partial = await subject.cache.get(cache_name, key, model)
        context.save = partial(subject.cache.put, cache_name, key)
    measurement = context.partial
    was_cached = measurement is not None and await check.is_complete(context, measurement)
    if not was_cached:
        async with subject.exclusive() if check.is_timed else nullcontext():
            measurement = await check.measure(context)
        if check.is_cacheable(measurement):
            await context.save(measurement)
    measurement = await check.annotate(context, measurement)
    evidence = _fail_closed(check, check.judge(context, measurement))
    return CheckOutcome(check, evidence, measurement, was_cached)


async def measure_baseline(name: str, subject: Subject, tables: BaseModel) -> None:
    """Run the part of a check that needs the live release, if the check will run at all."""
    if not isinstance(check := resolve(name, subject), Skip):
        context = CheckContext[Any, Any](subject, check.config_in(tables))
        if not skip_reason(check, context):
            await check.measure_baseline(context)


def error_evidence(error: ModelyardError) -> Evidence:
    """Return the evidence of a check that could not run, which never counts as a pass."""
    return Evidence(verdict=Verdict.ERROR, summary=error.message, hint=error.hint)


def _fail_closed(check: AnyCheck, evidence: Evidence) -> Evidence:
    """Overrule a verdict that rests on no data or on NaN, which is never over any limit."""
    if names := [name for name, value in evidence.metrics.items() if not math.isfinite(value)]:
        summary = f"The {check.title} check measured {evidence.metrics[names[0]]} for {names[0]}."
        hint = "Check that the model's outputs are finite."
        return Evidence(verdict=Verdict.FAILED, summary=summary, hint=hint)
    if evidence.verdict is Verdict.PASSED and not evidence.metrics:
        return Evidence(verdict=Verdict.ERROR, summary=f"The {check.title} check measured nothing.")
    return evidence


def _skipped(check: AnyCheck, skip: Skip) -> CheckOutcome:
    summary = f"{check.title.capitalize()} was not checked: {skip.reason}."
    return CheckOutcome(check, Evidence(verdict=Verdict.SKIPPED, summary=summary, hint=skip.hint))
