"""The memory check: the peak memory of the process that serves the model."""

from modelyard.checks.base import CheckContext, Skip
from modelyard.checks.baseline.base import BaselineCheck, matching_baseline
from modelyard.core.text import format_against_limit, format_bytes
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.regression import Measurement
from modelyard.schemas.suites import Memory

_NOISE_BYTES = 30_000_000
_MUCH_LESS = 0.8

Context = CheckContext[Memory, Measurement]


class MemoryCheck(BaselineCheck[Memory, Measurement]):
    name, config_type, unit = "memory", Memory, "MB"

    def skip_reason(self, context: Context) -> Skip | None:
        return None if context.subject.process else Skip("it cannot be seen through its server")

    async def measure(self, context: Context) -> Measurement:
        process = context.subject.process
        assert process
        await process.start()
        return Measurement(value=process.peak_memory() / 1e6)

    def as_baseline(self, measurement: Measurement) -> Measurement:
        return measurement

    def judge(self, context: Context, measurement: Measurement) -> Evidence:
        config, peak = context.config, measurement.value * 1e6
        summary = f"Peak memory {format_bytes(peak)}"
        evidence = self.unjudged(context, measurement, summary, has_limit=bool(config.max_gb))
        limits = [config.max_gb * 1e9] if config.max_gb else []
        if baseline := matching_baseline(context, ""):
            before = baseline.value * 1e6
            limits.append(before + max(config.tolerance * before, _NOISE_BYTES))
            evidence.summary += f", against {format_bytes(before)}"
            evidence.details["asks_for_baseline"] = peak < _MUCH_LESS * before - _NOISE_BYTES
            if peak > limits[-1]:
                more = format_against_limit(100 * (peak / before - 1), 100 * config.tolerance, 2)
                evidence.verdict = Verdict.FAILED
                evidence.summary += f": {more}% more, and {config.tolerance:.0%} is allowed"
        if config.max_gb and peak > config.max_gb * 1e9:
            gigabytes = format_against_limit(peak / 1e9, config.max_gb)
            evidence.verdict = Verdict.FAILED
            evidence.summary = f"Peak memory {gigabytes} GB, against a limit of {config.max_gb:g}"
        evidence.summary += "."
        evidence.limits = {"value": min(limits) / 1e6} if limits else {}
        return evidence
