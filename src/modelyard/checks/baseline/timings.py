"""The timed checks of a suite: startup, latency and throughput."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import Any, ClassVar, NamedTuple, TypeVar

from modelyard.checks.base import CheckContext, Skip
from modelyard.checks.baseline import comparison, paired
from modelyard.checks.baseline.base import BaselineCheck, matching_baseline, workload_digest
from modelyard.checks.baseline.sampling import Sampler, add_sample, serving_pids
from modelyard.checks.subject import Subject
from modelyard.checks.workloads import gather_or_cancel
from modelyard.core.text import format_against_limit
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.regression import Measurement, TimingMethod
from modelyard.schemas.suites import Latency, Startup, Throughput

C = TypeVar("C", Startup, Latency, Throughput)

_MAX_TURNS_PER_ROUND, _ROUND_SECONDS = 40, 3.0
_METHODS: dict[TimingMethod, str] = {
    "paired": "Paired with the baseline's artifact in this run, on unchanged software",
    "cpu time": "Compared with the stored CPU time, as the cores were contended",
    "wall time": "Compared with the stored wall time",
}


class Timings(NamedTuple):
    now: Measurement
    beside: Measurement | None = None  # The baseline's own replica, sample for sample.
    why_unpaired: str = ""


class TimedCheck(BaselineCheck[C, Timings], ABC):
    """Takes rounds of samples until the comparison is settled, in pairs if the baseline can run."""

    is_timed, unit = True, "s"
    min_samples_per_round: ClassVar[int] = 5
    restarts_process: ClassVar[bool] = False  # If so, no CPU clock spans a sample.

    @abstractmethod
    async def sampler(self, subject: Subject, config: C) -> Sampler: ...

    @abstractmethod
    def max_seconds(self, config: C) -> float | None:
        """Return the config's absolute limit, in seconds for one sample."""

    def workload(self, config: C) -> str:
        return ""

    def display(self, seconds: float) -> float:
        """Convert one sample's seconds to the check's unit."""
        return seconds

    def as_baseline(self, measurement: Timings) -> Measurement:
        return measurement.now

    async def measure(self, context: CheckContext[C, Timings]) -> Timings:
        if not matching_baseline(context, self.workload(context.config)):
            return Timings(await self._measure_alone(context))
        async with context.subject.open_baseline() as baseline:
            if isinstance(baseline, Skip):
                return Timings(await self._measure_alone(context), why_unpaired=baseline.reason)
            return await self._measure_in_pairs(context, baseline)

    async def _measure_alone(self, context: CheckContext[C, Timings]) -> Measurement:
        sample, now = await self._warm_up(context.subject, context.config)
        with_cpu = context.subject.yields_cpu and not self.restarts_process
        pids = serving_pids() if with_cpu else []
        for _ in range(comparison.ROUNDS):
            for _ in _round(self.min_samples_per_round):
                context.subject.progress(0, f"sample {len(now.seconds) + 1}")
                await add_sample(now, sample, pids)
            change = _compare(context, Timings(now))
            if not context.is_accepting and (not change or change.is_settled):
                break
        return now

    async def _measure_in_pairs(
        self, context: CheckContext[C, Timings], baseline: Subject
    ) -> Timings:
        sides = [await self._warm_up(each, context.config) for each in (context.subject, baseline)]
        (_, now), (_, beside) = sides
        for _ in range(paired.ROUNDS):
            for _ in _round(paired.MIN_PAIRS_PER_ROUND // 2):
                for side in paired.ORDER:
                    sample, series = sides[side]
                    context.subject.progress(0, f"sample {len(now.seconds + beside.seconds) + 1}")
                    await add_sample(series, sample)
            if paired.compare(now.seconds, beside.seconds, context.config.tolerance).is_settled:
                break
        return Timings(now, beside)

    async def _warm_up(self, subject: Subject, config: C) -> tuple[Sampler, Measurement]:
        """Return a sampler that has run once, and an empty series for it."""
        sample = await self.sampler(subject, config)
        await sample()
        return sample, Measurement(work=self.workload(config), value=0)

    def judge(self, context: CheckContext[C, Timings], measurement: Timings) -> Evidence:
        now = measurement.now
        limit, value = self.max_seconds(context.config), self.display(now.value)
        summary = f"{value:.3g} {self.unit} over {len(now.seconds)} samples"
        evidence = self.unjudged(context, now, summary, has_limit=bool(limit))
        if measurement.beside:
            evidence.metrics["baseline"] = measurement.beside.value
            self._warn_of_drift(context, measurement.beside, evidence)
        limits = [limit] if limit else []
        if baseline := evidence.metrics.get("baseline"):  # This is before any correction for noise.
            limits.append(baseline * (1 + context.config.tolerance))
        evidence.limits = {"value": self.display(min(limits))} if limits else {}
        evidence.metrics = {name: self.display(each) for name, each in evidence.metrics.items()}
        if change := _compare(context, measurement):
            self._judge_change(context, change, evidence)
            evidence.summary += f". {_METHODS[change.method]}"
            if measurement.why_unpaired:
                evidence.summary += f", and not paired: {measurement.why_unpaired}"
        if limit and now.value > limit and evidence.verdict is not Verdict.ERROR:
            median, limit = format_against_limit(value, self.display(limit)), self.display(limit)
            evidence.verdict = Verdict.FAILED
            evidence.summary = f"{median} {self.unit} at the median, against a limit of {limit:g}"
        evidence.summary += "."
        return evidence

    def _judge_change(
        self, context: CheckContext[C, Any], change: comparison.Comparison, evidence: Evidence
    ) -> None:
        tolerance = context.config.tolerance
        percent = format_against_limit(round(100 * abs(change.change), 4), 100 * tolerance, 2)
        kind = "CPU time" if change.method == "cpu time" else "time"
        difference = f"{percent}% {'more' if change.change > 0 else 'less'} {kind}"
        if _runs_on_this_cpu(context) and abs(change.machine) >= 0.05:
            difference += f" after correcting for the machine's own {change.machine:+.0%}"
        baseline = evidence.metrics["baseline"]
        evidence.summary += f", against {baseline:.3g}: {difference}, ±{change.noise:.0%}"
        evidence.details["asks_for_baseline"] = change.finding == "faster"
        evidence.details["method"] = change.method
        if change.finding == "slower":
            evidence.verdict = Verdict.FAILED
            evidence.summary += f", and {tolerance:.0%} is allowed"
        elif change.finding == "machine":
            evidence.verdict = Verdict.ERROR
            evidence.summary += f"; the machine itself takes {change.machine:.0%} more"
        elif change.finding == "contended":
            evidence.verdict = Verdict.ERROR
            evidence.summary += "; other processes had the cores, which may be the whole cause"
        elif not change.is_settled:
            least = change.noise if change.method == "paired" else 2 * change.noise
            warning = f"The {self.name} is too noisy to show a change under {least:.0%}."
            evidence.warnings.append(warning)

    def _warn_of_drift(
        self, context: CheckContext[C, Any], beside: Measurement, evidence: Evidence
    ) -> None:
        """Warn if the baseline has itself slowed down, which the pairs cannot show."""
        drift = _compare(context, Timings(beside))
        if drift and context.baseline and drift.finding in ("slower", "machine", "contended"):
            evidence.warnings.append(
                f"The baseline's own {self.name} is {self.display(beside.value):.3g} {self.unit}, "
                f"and was {self.display(context.baseline.value):.3g} when it was accepted. "
                "The machine is busier, or something that is not recorded has changed."
            )


class StartupCheck(TimedCheck[Startup]):
    name, config_type, restarts_process = "startup", Startup, True

    def skip_reason(self, context: CheckContext[Startup, Timings]) -> Skip | None:
        return None if context.subject.process else Skip("it cannot be seen through its server")

    def max_seconds(self, config: Startup) -> float | None:
        return config.max_seconds

    async def sampler(self, subject: Subject, config: Startup) -> Sampler:
        process = subject.process

        async def restart() -> float:
            assert process
            await process.stop()
            started = time.perf_counter()
            await process.start()
            return time.perf_counter() - started

        return restart


class LatencyCheck(TimedCheck[Latency]):
    name, config_type, min_samples_per_round = "latency", Latency, 10

    def max_seconds(self, config: Latency) -> float | None:
        return config.max_seconds

    def workload(self, config: Latency) -> str:
        return workload_digest(config.input_tokens, config.output_tokens)

    async def sampler(self, subject: Subject, config: Latency) -> Sampler:
        request = await subject.timed_request((config.input_tokens, config.output_tokens))

        async def send_one() -> float:
            return (await request()).seconds

        return send_one


class ThroughputCheck(TimedCheck[Throughput]):
    name, config_type, unit = "throughput", Throughput, "requests a second"

    def max_seconds(self, config: Throughput) -> float | None:
        return 1 / config.min_rate if config.min_rate else None

    def workload(self, config: Throughput) -> str:
        return workload_digest(config.input_tokens, config.output_tokens, config.clients)

    def display(self, seconds: float) -> float:
        return 1 / seconds

    async def sampler(self, subject: Subject, config: Throughput) -> Sampler:
        request = await subject.timed_request((config.input_tokens, config.output_tokens))

        async def send_concurrently() -> float:
            timings = await gather_or_cancel(request() for _ in range(config.clients))
            return max(timing.seconds for timing in timings) / config.clients

        return send_concurrently


def _round(minimum: int) -> Iterator[int]:
    """Count one round's turns: the minimum, and more while they are quick."""
    deadline = time.monotonic() + _ROUND_SECONDS
    for turn in range(_MAX_TURNS_PER_ROUND):
        if turn >= minimum and time.monotonic() >= deadline:
            return
        yield turn


def _runs_on_this_cpu(context: CheckContext[Any, Any]) -> bool:
    return bool(context.subject.process and context.subject.process.runs_on_cpu)


def _compare(context: CheckContext[Any, Any], timings: Timings) -> comparison.Comparison | None:
    now, tolerance = timings.now, context.config.tolerance
    if timings.beside:
        return paired.compare(now.seconds, timings.beside.seconds, tolerance)
    if not (baseline := matching_baseline(context, now.work)):
        return None
    return comparison.compare(now, baseline, tolerance, on_these_cores=_runs_on_this_cpu(context))
