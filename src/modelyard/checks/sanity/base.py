"""What the sanity checks of all tasks share: their caching, their verdict and their report."""

from abc import abstractmethod
from collections.abc import Iterator
from functools import partial
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from pydantic import BaseModel

from modelyard.checks.base import Check, CheckContext, require_policy
from modelyard.checks.catalog import ServedModel
from modelyard.checks.presentation import KeyMetric, ReportRow, SampleReply, Samples
from modelyard.core.digest import digest_of
from modelyard.schemas.checks import SanityCheck
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.policy import SanityLimit

METHOD_VERSION = 2
_MAX_PLAUSIBLE_DROP = 0.1  # An eval whose interval allows more is too small to waive sanity.

P = TypeVar("P", bound=BaseModel)  # What one model gave for the built-in inputs.


class Probed(NamedTuple, Generic[P]):
    release: str
    probe: P
    live_release: str | None
    live_probe: P | None  # None if there is no live release, or it has another task.
    is_without_defaults: bool = False  # Whether both were probed with their defaults cleared.


class Findings(NamedTuple):
    problems: list[str]  # Each completes "Compared with the live release, ...".
    metrics: dict[str, float]
    rows: list[str]
    outputs: list[dict[str, Any]]  # Each has a `prompt`, a `reply`, a `live_reply` and a `note`.
    is_live_coherent: bool = True
    warnings: tuple[str, ...] = ()


class BaseSanity(Check[SanityCheck, Probed[P]]):
    name, config_type, limit_type = "sanity", SanityCheck, SanityLimit
    description = (
        "Built-in inputs that catch a collapse which the live release does not share, such as "
        "empty replies, loops or constant outputs. Log loss is how surprised the model is by "
        "ordinary replies. It catches a ruined model, not a slightly worse one."
    )
    in_suites = False
    loosening_hint = "Or set checks.sanity.enabled=false."
    probe_type: ClassVar[tuple[str, type[Any]]]  # The name and model that probes are cached under.

    @abstractmethod
    async def probe(self, context: CheckContext[SanityCheck, Any], model: ServedModel) -> P:
        """Run the built-in inputs through a model."""

    @abstractmethod
    def compare(self, probe: P, live: P | None) -> Findings:
        """Return the problems that the live release, if there is one, does not share."""

    def tighten(self, config: SanityCheck, limit: SanityLimit) -> SanityCheck:
        if not limit.enabled:
            return config
        require_policy(config.enabled, "sanity.enabled", "true")
        return config.model_copy(update={"waivable": config.waivable and limit.waivable})

    async def measure_baseline(self, context: CheckContext[SanityCheck, Any]) -> None:
        if (live := await context.subject.catalog.baseline()) and live.can_replace(
            context.subject.task
        ):
            await self._cached_probe(context, live)
            await self._cached_probe(context, live.without_defaults())

    async def measure(self, context: CheckContext[SanityCheck, Probed[P]]) -> Probed[P]:
        """If the release's defaults show no problem, look again without them. They may hide one."""
        model, live = (
            await context.subject.as_served_model(),
            await context.subject.catalog.baseline(),
        )
        probed = await self._probe_both(context, model, live)
        if live and model.cache_key_without_defaults and not self._has_collapsed(probed):
            bare = await self._probe_both(
                context, model.without_defaults(), live.without_defaults()
            )
            if self._has_collapsed(bare):
                return bare._replace(is_without_defaults=True)
        return probed

    def judge(self, context: CheckContext[SanityCheck, Probed[P]], probed: Probed[P]) -> Evidence:
        found, live = self.compare(probed.probe, probed.live_probe), probed.live_release
        problems, warnings, verdict = (
            "; ".join(found.problems),
            list(found.warnings),
            Verdict.MEASURED,
        )
        if probed.is_without_defaults:
            problems += ", once a caller overrides its defaults"
        if not (probed.live_probe and found.is_live_coherent):
            why = "is incoherent on these inputs" if probed.live_probe else "has another task"
            why = f"{live} {why}" if live else "there is no live release"
            summary = f"Sanity can only warn, because {why}."
            if problems:
                warnings.append(
                    f"It looks broken: {problems}. A narrow fine-tune can look like this, so "
                    "judge one by an eval of its own task."
                )
        elif not problems:
            verdict, summary = Verdict.PASSED, f"It shows no collapse, compared with {live}."
        elif context.config.waivable and _is_vouched_for(context.subject.evidence.get("eval")):
            summary = "Sanity only warns, because the eval passed."
            warnings.append(f"Compared with {live}, {problems}.")
        else:
            verdict, summary = Verdict.FAILED, f"Compared with {live}, {problems}."
        return Evidence(
            verdict=verdict,
            summary=summary,
            hint=self._failure_hint(context.config) if verdict is Verdict.FAILED else "",
            metrics={"problems": len(found.problems)} | found.metrics,
            warnings=warnings,
            details={
                "release": probed.release,
                "compared_with": live,
                "rows": found.rows,
                "outputs": found.outputs,
            },
        )

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        yield from map(ReportRow, evidence.details["rows"])

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        if "log_loss" in (m := evidence.metrics):
            yield KeyMetric("Log loss, in bits per byte", m["log_loss"], "{:.2f}", "lower")

    def samples(self, evidence: Evidence) -> Samples:
        details = evidence.details
        replies = [
            SampleReply(each["prompt"], each["reply"], each["note"], each["live_reply"])
            for each in details["outputs"]
        ]
        title = "The outputs for the sanity check's inputs"
        return Samples(title, replies, (details["release"], details["compared_with"]))

    def _failure_hint(self, config: SanityCheck) -> str:
        waiver = "give it an eval of its own task with --eval FILE, or " if config.waivable else ""
        return (
            "The report has the outputs side by side. If the change is intended, as in a narrow "
            f"fine-tune, {waiver}release it under a new name. {self.loosening_hint}"
        )

    async def _probe_both(
        self, context: CheckContext[SanityCheck, Any], model: ServedModel, live: ServedModel | None
    ) -> Probed[P]:
        probe = partial(self._cached_probe, context)
        live_probe = await probe(live) if live and live.can_replace(model.task) else None
        return Probed(model.name, await probe(model), live.name if live else None, live_probe)

    def _has_collapsed(self, probed: Probed[P]) -> bool:
        found = self.compare(probed.probe, probed.live_probe)
        return bool(probed.live_probe and found.is_live_coherent and found.problems)

    async def _cached_probe(self, context: CheckContext[SanityCheck, Any], model: ServedModel) -> P:
        """The live release was probed when it was released, so it seldom needs to run now."""
        cache, (name, kind) = context.subject.cache, self.probe_type
        key = digest_of(METHOD_VERSION, model.cache_key)
        probe: P | None = await cache.get(name, key, kind) if cache else None
        if not probe:
            context.subject.progress(0, f"running {model.name}")
            probe = await self.probe(context, model)
            if cache:
                await cache.put(name, key, probe)
        return probe


def _is_vouched_for(evidence: Evidence | None) -> bool:
    """Return whether an eval passed on its merits, and not for lack of cases or right answers."""
    if not (evidence and evidence.verdict is Verdict.PASSED and evidence.metrics["score"] > 0):
        return False
    drop, largest_drop = (
        -evidence.metrics.get(key, -1) for key in ("difference", "difference_low")
    )
    if "max_drop" in evidence.limits and drop > evidence.limits["max_drop"] + 1e-9:
        return False
    return "min_score" in evidence.limits or largest_drop <= _MAX_PLAUSIBLE_DROP
