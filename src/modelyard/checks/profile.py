"""The throughput check, whose key is `profile`: one replica under rising concurrency."""

import time
from collections.abc import Iterator, Mapping, Sequence
from itertools import pairwise

import numpy as np
from pydantic import BaseModel

from modelyard.checks.base import Check, CheckContext, Skip
from modelyard.checks.presentation import KeyMetric, Line, LineChart, ReportRow, Table
from modelyard.checks.stress import summarize
from modelyard.checks.workloads import TimedRequest, Timing, gather_or_cancel, lacks_samples
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Progress
from modelyard.core.text import pluralize
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_PERCENTILE, Checks, ProfileCheck
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.spec import Spec
from modelyard.schemas.tasks import ALL_TASKS

METHOD_VERSION = 1
_MAX_CLIENTS = 64
# Each concurrency level runs until it has reached both of these.
_MIN_REQUESTS_PER_CLIENT, _MIN_LEVEL_SECONDS = 2, 0.5


class Level(BaseModel):
    clients: int
    seconds: float
    timings: list[Timing]

    @property
    def requests_per_second(self) -> float:
        return len(self.timings) / self.seconds

    @property
    def tokens_per_second(self) -> float:
        """Output tokens per second, or input tokens for a model that generates none."""
        return sum(t.output_tokens or t.input_tokens for t in self.timings) / self.seconds

    def latency(self, percentile: float) -> float:
        return float(np.percentile([timing.seconds for timing in self.timings], percentile))


class Curve(BaseModel):
    levels: list[Level]
    live_requests: int = 0
    shared_replica: bool = False


Context = CheckContext[ProfileCheck, Curve]


class Profile(Check[ProfileCheck, Curve]):
    name, config_type = "profile", ProfileCheck
    description = "The peak rate of one replica, as the number of concurrent clients doubles."
    tasks, is_timed, in_suites = ALL_TASKS, True, False
    cached_as = "Curve", Curve

    @property
    def title(self) -> str:
        return "throughput"

    def is_gate(self, config: ProfileCheck, spec: Spec, inputs: Inputs) -> bool:
        return False

    def skip_reason(self, context: Context) -> Skip | None:
        subject = context.subject
        return (
            Skip("the spec has no samples") if lacks_samples(subject.task, subject.spec) else None
        )

    async def cache_key(self, context: Context) -> str:
        spec, served = context.subject.spec, await context.subject.identity()
        request = spec.generation.model_dump(include={"max_input_tokens", "truncate", "best_of"})
        workload = request, spec.samples, served.dependencies, context.config.seconds
        return digest_of(
            METHOD_VERSION, served.replicas, served.engine_version, served.hardware, workload
        )

    async def measure(self, context: Context) -> Curve:
        subject = context.subject
        async with subject.dedicated_request() as (request, slots, is_shared):
            count_live_requests = subject.traffic.counter()
            levels = await sweep(request, slots, context.config.seconds, subject.progress)
        return Curve(levels=levels, live_requests=count_live_requests(), shared_replica=is_shared)

    def is_cacheable(self, measurement: Curve) -> bool:
        return not (measurement.live_requests or measurement.shared_replica)

    def judge(self, context: Context, measurement: Curve) -> Evidence:
        return conclude(measurement, context.subject.checks)

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        m = evidence.metrics
        tokens = f", {m['tokens_per_second']:,.0f} tokens" if m["tokens_per_second"] else ""
        best = f"{m['requests_per_second']:.3g} requests{tokens} a second"
        yield ReportRow(f"{best}, with {pluralize(int(m['clients']), 'client')}")
        if "capacity_clients" in m:
            rate = f"{m['capacity_requests_per_second']:.3g} requests a second"
            yield ReportRow(
                f"{m['capacity_clients']:.1f} clients, {rate}, within the latency limit"
            )
        for unit in ("tokens", "requests"):
            if cost := m.get(f"cost_per_million_{unit}"):
                yield ReportRow(f"{cost:.3g} for a million {unit}")

    def charts(self, evidence: Evidence, others: Mapping[str, Evidence]) -> Iterator[LineChart]:
        levels = evidence.details["levels"]
        clients = [str(level["clients"]) for level in levels]
        rate = Line("requests a second", [level["requests_per_second"] for level in levels])
        note = "Requests a second, by concurrent clients."
        yield LineChart("Throughput", clients, [rate], note=note)
        latency = [Line(p, [level["latency"][p] for level in levels]) for p in ("p50", "p90")]
        limit = others["stress"].limits.get("max_latency") if "stress" in others else None
        note = "Seconds, by concurrent clients."
        yield LineChart("Latency under load", clients, latency, limit, note)

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        m = evidence.metrics
        yield KeyMetric("Requests a second", m["requests_per_second"], better="higher")
        if m["tokens_per_second"]:
            yield KeyMetric("Tokens a second", m["tokens_per_second"], "{:,.0f}", "higher")
        for unit in ("tokens", "requests"):
            if cost := m.get(f"cost_per_million_{unit}"):
                yield KeyMetric(f"Cost of a million {unit}", cost, better="lower")

    def describe_workload(self, evidence: Evidence) -> str:
        m = evidence.metrics
        tokens = m["tokens_per_second"] / m["requests_per_second"]
        return f"{tokens:,.0f} tokens a request" if tokens else ""

    def table(self, evidence: Evidence) -> Table:
        def seconds(summary: dict[str, float] | None) -> str:
            return " / ".join(f"{value:.3g}" for value in summary.values()) if summary else ""

        rows = [
            (
                str(level["clients"]),
                f"{level['requests_per_second']:.3g}",
                f"{level['tokens_per_second']:,.0f}",
                seconds(level["latency"]),
                seconds(level["first_token"]),
            )
            for level in evidence.details["levels"]
        ]
        header = "clients", "requests/s", "tokens/s", "latency: mean / p50 / p90", "first token"
        return Table(header, rows)


async def sweep(
    request: TimedRequest, slots: int, seconds: float, progress: Progress
) -> list[Level]:
    """Double the concurrency until it is twice the slots, or the time budget runs out."""
    await request()  # This warms the replica up.
    levels: list[Level] = []
    clients, spent = 1, 0.0
    while clients <= min(2 * slots, _MAX_CLIENTS):
        if len(levels) >= 2 and spent + 2 * levels[-1].seconds > seconds:
            break
        progress(min(spent / seconds, 1), pluralize(clients, "client"))
        try:
            levels.append(await _run_level(request, clients))
        except ModelyardError as error:
            if not (levels and error.is_a(Code.OVERLOADED)):
                raise
            break  # A full queue ends the curve, and is not an error.
        clients, spent = 2 * clients, spent + levels[-1].seconds
    return levels


async def _run_level(request: TimedRequest, clients: int) -> Level:
    started, timings = time.perf_counter(), list[Timing]()

    async def client() -> None:
        sent = 0
        while sent < _MIN_REQUESTS_PER_CLIENT or time.perf_counter() - started < _MIN_LEVEL_SECONDS:
            timings.append(await request())
            sent += 1

    await gather_or_cancel(client() for _ in range(clients))
    return Level(clients=clients, seconds=time.perf_counter() - started, timings=timings)


def capacity(levels: Sequence[Level], limit: float, percentile: float) -> tuple[float, float]:
    """Return the concurrency and throughput at which latency first reaches `limit`."""
    if levels[0].latency(percentile) > limit:
        return 0, 0
    for within, over in pairwise(levels):
        latencies = within.latency(percentile), over.latency(percentile)
        if latencies[1] > limit:
            clients = np.interp(limit, latencies, (within.clients, over.clients))
            rate = np.interp(
                limit, latencies, (within.requests_per_second, over.requests_per_second)
            )
            return float(clients), float(rate)
    return levels[-1].clients, levels[-1].requests_per_second


def conclude(curve: Curve, checks: Checks) -> Evidence:
    best = max(curve.levels, key=lambda level: level.requests_per_second)
    metrics = {
        "requests_per_second": best.requests_per_second,
        "tokens_per_second": best.tokens_per_second,
        "clients": best.clients,
        "live_requests": curve.live_requests,
    }
    summary = f"Throughput peaks at {best.requests_per_second:.3g} requests a second"
    summary += f", with {pluralize(best.clients, 'client')}"
    warnings = []
    if curve.shared_replica:
        warnings.append("There was no memory for a dedicated replica, so the release's was used.")
    if curve.live_requests:
        warnings.append(
            f"{pluralize(curve.live_requests, 'live request')} ran during the throughput check."
        )
    if limit := checks.stress.max_latency:
        clients, rate = capacity(
            curve.levels, limit, checks.stress.percentile or DEFAULT_PERCENTILE
        )
        metrics |= {"capacity_clients": clients, "capacity_requests_per_second": rate}
        if clients == curve.levels[-1].clients:
            warnings.append(
                "Latency stayed within its limit throughout, so the capacity is a lower bound."
            )
    if price := checks.profile.hourly_price:
        unit = "tokens" if best.tokens_per_second else "requests"
        metrics[f"cost_per_million_{unit}"] = price / 3600 / metrics[f"{unit}_per_second"] * 1e6
    return Evidence(
        verdict=Verdict.MEASURED,
        summary=f"{summary}.",
        metrics=metrics,
        warnings=warnings,
        details={"levels": [_describe_level(level) for level in curve.levels]},
    )


def _describe_level(level: Level) -> dict[str, object]:
    def spread(seconds: list[float]) -> dict[str, float] | None:
        summary = summarize(seconds) if seconds else None
        return {name: summary[name] for name in ("mean", "p50", "p90")} if summary else None

    return {
        "clients": level.clients,
        "requests": len(level.timings),
        "requests_per_second": level.requests_per_second,
        "tokens_per_second": level.tokens_per_second,
        "latency": spread([timing.seconds for timing in level.timings]),
        "first_token": spread([s for t in level.timings if (s := t.first_token_seconds)]),
    }
