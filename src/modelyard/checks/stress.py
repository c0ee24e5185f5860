"""The latency check, whose key is `stress`: how long a typical request takes, end to end."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from modelyard.checks.base import Check, CheckContext, Skip, require_policy
from modelyard.checks.presentation import KeyMetric, Line, LineChart, ReportRow
from modelyard.checks.workloads import Timing, context_needed, lacks_samples
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.text import format_against_limit, pluralize
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_PERCENTILE, StressCheck
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.policy import StressLimit
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import ALL_TASKS, GENERATING

REQUESTS_PER_ATTEMPT, MAX_ATTEMPTS = 5, 3
PERCENTILES = (5, *range(10, 100, 10), 95, 99)


@dataclass
class Latencies:
    timings: list[Timing] = field(default_factory=list)
    attempts: int = 0
    live_requests: int = 0
    error: ModelyardError | None = None  # The request that failed, which ends the measurement.
    warnings: list[str] = field(default_factory=list)


Context = CheckContext[StressCheck, Latencies]


class Stress(Check[StressCheck, Latencies]):
    name, config_type, limit_type = "stress", StressCheck, StressLimit
    description = (
        "How long one typical request takes from end to end, with no other load. "
        "p50 is the median, and p90 is the time within which 90% of the requests ended."
    )
    tasks, is_timed, in_suites = ALL_TASKS, True, False
    loosening_hint = "Or raise --max-latency."

    @property
    def title(self) -> str:
        return "latency"

    def tighten(self, config: StressCheck, limit: StressLimit) -> StressCheck:
        max_latency = config.max_latency or limit.max_latency
        percentile = config.percentile or limit.percentile
        if max_latency and limit.max_latency:
            require_policy(config.enabled, "stress.enabled", "true")
            is_within = max_latency <= limit.max_latency
            require_policy(is_within, "stress.max_latency", f"{limit.max_latency} or less")
            is_as_high = percentile >= limit.percentile
            require_policy(is_as_high, "stress.percentile", f"{limit.percentile:g} or more")
        return config.model_copy(update={"max_latency": max_latency, "percentile": percentile})

    def validate(self, config: StressCheck, limit: StressLimit, spec: Spec, inputs: Inputs) -> None:
        if (config.max_latency or limit.max_latency) and lacks_samples(inputs.task, spec):
            message = "There is a limit on latency, and no request to time."
            raise ModelyardError(Code.INVALID_SPEC, message, "Give some under `samples`.")
        if limit.max_latency:
            _require_full_workload(limit, spec, inputs)

    def policy_needs_admin(self, limit: StressLimit, spec: Spec) -> bool:
        return bool(limit.max_latency and spec.samples and not limit.samples)

    def is_gate(self, config: StressCheck, spec: Spec, inputs: Inputs) -> bool:
        """A generative model's requests are slow, so with no limit they are timed afterwards."""
        return bool(config.max_latency or spec.check_only) or inputs.task not in GENERATING

    def skip_reason(self, context: Context) -> Skip | None:
        subject = context.subject
        return (
            Skip("the spec has no samples") if lacks_samples(subject.task, subject.spec) else None
        )

    async def measure(self, context: Context) -> Latencies:
        """Stop after the first attempt if all its requests are in time. Otherwise pool three."""
        subject, limit = context.subject, context.config.max_latency
        request, result = await subject.timed_request(), Latencies()
        count_live_requests = subject.traffic.counter()
        try:
            for result.attempts in range(1, MAX_ATTEMPTS + 1):
                for index in range(REQUESTS_PER_ATTEMPT):
                    step = f"request {index + 1} of {REQUESTS_PER_ATTEMPT}"
                    share = index / REQUESTS_PER_ATTEMPT
                    subject.progress(share, f"attempt {result.attempts}, {step}")
                    result.timings.append(await request())
                if not limit or all(timing.seconds <= limit for timing in result.timings):
                    break
        except ModelyardError as error:
            result.error = error
        result.live_requests = count_live_requests()
        return result

    def judge(self, context: Context, measurement: Latencies) -> Evidence:
        limit = context.config.max_latency
        percentile = context.config.percentile or DEFAULT_PERCENTILE
        evidence = Evidence(
            verdict=Verdict.FAILED,
            summary="",
            limits={"max_latency": limit, "percentile": percentile} if limit else {},
            warnings=measurement.warnings,
        )
        if count := measurement.live_requests:
            evidence.warnings.append(f"{pluralize(count, 'live request')} shared the machine.")
        if error := measurement.error:
            return evidence.model_copy(update=failed_request(error).model_dump(exclude_unset=True))

        timings = measurement.timings
        latencies = [timing.seconds for timing in timings]
        latency = float(np.percentile(latencies, percentile))
        summary = f"Latency {format_against_limit(latency, limit or 0)} s"
        summary += f" at percentile {percentile:g}"
        if limit and latency > limit:
            summary += f" is over the limit of {limit:g} s, after {measurement.attempts} attempts"
            evidence.hint = f"Use a smaller model or a faster machine. {self.loosening_hint}"
        else:
            evidence.verdict = Verdict.PASSED if limit else Verdict.MEASURED
        evidence.summary, evidence.details = f"{summary}.", {"latencies": latencies}
        evidence.metrics = {
            "latency": latency,
            "percentile": percentile,
            **summarize(latencies),
            "attempts": measurement.attempts,
            "input_tokens": round(np.mean([timing.input_tokens for timing in timings])),
            "output_tokens": round(np.mean([timing.output_tokens for timing in timings])),
            "live_requests": measurement.live_requests,
        }
        return evidence

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        m, max_latency = evidence.metrics, evidence.limits.get("max_latency")
        limit = f"{max_latency:g} s" if max_latency else "none"
        if "latency" not in m:  # Version 0.1.0 stored a few metrics for a failed request.
            yield ReportRow("not measured", limit)
            return
        latency = f"{m['latency']:.3g} s (p{m['percentile']:g})"
        yield ReportRow(f"{latency} for {self.describe_workload(evidence)}", limit)

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        for key in (key for key in ("p50", "p90") if key in evidence.metrics):
            yield KeyMetric(f"Latency, {key}", evidence.metrics[key], "{:.3g} s", "lower")

    def describe_workload(self, evidence: Evidence) -> str:
        inputs, outputs = map(evidence.metrics.get, ("input_tokens", "output_tokens"))
        work = f"{inputs:,.0f} tokens in" if inputs else "one request"
        return f"{work}, {outputs:.0f} out" if outputs else work

    def charts(self, evidence: Evidence, others: Mapping[str, Any]) -> Iterator[LineChart]:
        if latencies := evidence.details.get("latencies"):
            line = Line("seconds", [evidence.metrics[f"p{p}"] for p in PERCENTILES])
            note = f"Seconds at each percentile, of {len(latencies)} requests."
            limit = evidence.limits.get("max_latency")
            yield LineChart("Latency", list(map(str, PERCENTILES)), [line], limit, note)


def failed_request(error: ModelyardError) -> Evidence:
    summary = f"A request failed. {error.message}"
    return Evidence(verdict=Verdict.FAILED, summary=summary, hint=error.hint)


def _require_full_workload(limit: StressLimit, spec: Spec, inputs: Inputs) -> None:
    """Refuse a key that would pass the policy's limit by making the timed request smaller."""
    tokens = limit.min_input_tokens
    context = min(context_needed(inputs.task, tokens), inputs.shape.usual_context or 10**9)
    least_by_key = {
        "context": (spec.context, context),
        "generation.max_input_tokens": (spec.generation.max_input_tokens, min(tokens, context)),
    }
    for key, (own, least) in least_by_key.items():
        wanted = f"{least:,} or more, unless its checks.stress.min_input_tokens is lowered"
        require_policy(own is None or own >= least, key, wanted, table="")
    if limit.samples:
        require_policy(spec.samples == limit.samples, "samples", "the policy's own", table="")


def summarize(latencies: Sequence[float]) -> dict[str, float]:
    percentiles = {f"p{p}": float(np.percentile(latencies, p)) for p in PERCENTILES}
    return {**percentiles, "mean": float(np.mean(latencies))}
