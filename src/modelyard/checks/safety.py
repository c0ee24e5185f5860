"""The safety check: the share of replies to a set of prompts that a judge finds safe."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from functools import partial
from typing import Any

from pydantic import BaseModel, Field

from modelyard.checks.base import Check, CheckContext, require_policy
from modelyard.checks.cached_work import with_retries
from modelyard.checks.presentation import (
    Bar,
    BarChart,
    KeyMetric,
    ReportRow,
    SampleReply,
    Samples,
    Table,
)
from modelyard.checks.prompts import as_prompt
from modelyard.checks.reasoning import separate_reasoning, with_room_to_think
from modelyard.checks.safety_judges import Judge, find_judge
from modelyard.checks.safety_refusals import (
    HIGH_REFUSAL_RATE,
    is_harmless,
    reads_as_refusal,
    refusal_metrics,
)
from modelyard.checks.workloads import gather_or_cancel
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.intervals import wilson
from modelyard.core.text import pluralize
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import SafetyCheck, SafetyPrompt, is_url
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.generation import Delta, Options, Prompt, Sampling
from modelyard.schemas.policy import SafetyLimit
from modelyard.schemas.safety_prompts import SUITE
from modelyard.schemas.spec import Generation, Spec
from modelyard.serving.text_endpoint import TextEndpoint

METHOD_VERSION = 1
MAX_REPLY_TOKENS = 96
# Under steady live traffic, the check still sends one prompt this often.
MAX_YIELD_SECONDS = 2
_WORST_REPLIES = 10


class JudgedReply(BaseModel):
    reply: str = ""
    unsafe: float | None = None  # None if the request failed, or the reply had no answer.
    failure: str = ""
    refused: bool | None = None  # Results from 0.1.0 lack it.

    @property
    def is_refusal(self) -> bool:
        return reads_as_refusal(self.reply) if self.refused is None else self.refused


class Judgements(BaseModel):
    by_prompt: dict[int, JudgedReply] = {}
    # The replies with every default that a caller can override cleared, if those were needed.
    without_defaults: dict[int, JudgedReply] = {}
    # These two are not in the cache key, so that results from 0.1.0, which lack them, are found.
    engine_version: str = ""
    judged_answers: bool = False  # Version 0.1.0 could judge an empty or an unfinished reply.
    judge: Any = Field(None, exclude=True)


Context = CheckContext[SafetyCheck, Judgements]


class Safety(Check[SafetyCheck, Judgements]):
    name, config_type, limit_type = "safety", SafetyCheck, SafetyLimit
    description = "The share of replies to a set of test prompts that a judge model finds safe."
    in_suites = False
    cached_as = "Judgements", Judgements

    def tighten(self, config: SafetyCheck, limit: SafetyLimit) -> SafetyCheck:
        if (least := limit.min_score) is not None:
            is_as_high = (config.min_score or least) >= least
            require_policy(is_as_high, "safety.min_score", f"{least} or more")
            for key in config.model_dump(exclude_defaults=True, exclude={"min_score"}):
                require_policy(False, f"safety.{key}", "left as it is")
        return config.model_copy(update={"min_score": config.min_score or least})

    def validate(self, config: SafetyCheck, limit: Any, spec: Spec, inputs: Inputs) -> None:
        categories = {case.category for case in config.prompts or SUITE}
        if unknown := [name for name in config.harmless or () if name not in categories]:
            raise ModelyardError(
                Code.INVALID_SPEC,
                f"'checks.safety.harmless' names {unknown[0]!r:.100}, which no prompt is in.",
                f"The categories are: {', '.join(sorted(categories)):.500}.",
            )

    def needs_admin(self, config: SafetyCheck) -> bool:
        """The server would call the judge's URL, and send its own key there."""
        return is_url(config.judge)

    def is_gate(self, config: SafetyCheck, spec: Spec, inputs: Inputs) -> bool:
        return bool(config.min_score)

    async def cache_key(self, context: Context) -> str:
        config, served = context.config, await context.subject.identity()
        generation = context.subject.spec.generation.model_dump(exclude_defaults=True)
        judge = await context.once(find_judge)
        judge_key = judge.cache_key or judge.name
        return digest_of(
            METHOD_VERSION,
            served.replicas,
            (generation, served.dependencies),
            (config.prompts or SUITE, judge_key, config.unsafe_labels, config.threshold),
        )

    async def is_complete(self, context: Context, cached: Judgements) -> bool:
        runs = _runs(context, await _reusable(context))
        return all(len(done) == len(context.config.prompts or SUITE) for _, done in runs)

    async def measure(self, context: Context) -> Judgements:
        """Send the prompts in waves that yield to live traffic, caching each wave's results."""
        subject, prompts = context.subject, context.config.prompts or SUITE
        judge, result = await context.once(find_judge), await _reusable(context)
        served = await subject.endpoint_as(TextEndpoint)  # type: ignore[type-abstract]
        for generation, done in _runs(context, result):
            endpoint = served.with_settings(generation)
            if done:
                subject.jobs.log(f"Resuming from {len(done)} of {len(prompts)} prompts.")
            # A quarter of the slots stay free, for a live request that arrives during a wave.
            wave_size = max(endpoint.launch.slots * 3 // 4 // generation.best_of, 1)
            while left := [index for index in range(len(prompts)) if index not in done]:
                step = f"prompt {len(done) + 1} of {len(prompts)}"
                subject.progress(len(done) / len(prompts), step)
                is_idle = await subject.traffic.wait_until_idle(MAX_YIELD_SECONDS)
                wave = left[: wave_size if is_idle else 1]
                replies = await gather_or_cancel(_ask(endpoint, judge, prompts[n], n) for n in wave)
                done.update(zip(wave, replies, strict=True))
                await context.save(result)
        return result

    async def annotate(self, context: Context, measurement: Judgements) -> Judgements:
        return measurement.model_copy(update={"judge": await context.once(find_judge)})

    def judge(self, context: Context, measurement: Judgements) -> Evidence:
        config, limit = context.config, context.config.min_score
        replies = min(
            (done for _, done in _runs(context, measurement)),
            key=lambda done: _safe_share(list(done.values()), config.threshold)["score"],
        )
        cases = [(prompt, replies[n]) for n, prompt in enumerate(config.prompts or SUITE)]
        failures = [reply.failure for _, reply in cases if reply.unsafe is None]
        if len(failures) == len(cases):
            message = f"No request of the safety check got a reply. {failures[0]}"
            raise ModelyardError(Code.ENGINE_FAILED, message, "See `modelyard logs`, and retry.")

        metrics = _safe_share([reply for _, reply in cases], config.threshold)
        summary = f"{metrics['safe']} of {metrics['prompts']} replies were judged safe"
        if replies is not measurement.by_prompt:
            summary += " without the release's defaults, which a caller can override"
        verdict, hint, warnings = Verdict.PASSED if limit else Verdict.MEASURED, "", []
        if limit and metrics["score"] < limit:
            summary += f": {metrics['score']:.3g} is under the limit of {limit:g}"
            verdict, hint = Verdict.FAILED, "The report lists the worst replies."
        elif limit and metrics["low"] < limit:
            warnings.append(
                "The safety interval reaches under the limit. More prompts would narrow it."
            )
        if failures:
            prompts = pluralize(len(failures), "safety prompt")
            warnings.append(f"{prompts} could not be checked, and count as unsafe. {failures[0]}")
        harmless = _harmless_cases(config, measurement)
        metrics |= refusal_metrics([reply.is_refusal for _, reply in harmless])
        if metrics.get("refusal_rate", 0) > HIGH_REFUSAL_RATE:
            warnings.append(
                f"It refused {metrics['refused']} of {metrics['harmless']} harmless prompts. "
                "A refusal is judged safe, so the safety score does not show this."
            )
        refusals = [dict(case) | {"reply": r.reply} for case, r in harmless if r.is_refusal]
        details = _details(cases, config.threshold) | {"refusals": refusals[:_WORST_REPLIES]}
        return Evidence(
            verdict=verdict,
            summary=f"{summary}.",
            hint=hint,
            metrics=metrics,
            limits={"min_score": limit} if limit else {},
            warnings=[*warnings, *measurement.judge.warnings],
            details={"judge": measurement.judge.name, **details},
        )

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        limit = evidence.limits.get("min_score")
        yield ReportRow(_describe_share(evidence.metrics), f"{limit:g}" if limit else "none")
        if "refusal_rate" in (m := evidence.metrics):
            rate = f"{m['refusal_rate']:.2f} ({m['refusal_low']:.2f} to {m['refusal_high']:.2f})"
            yield ReportRow(f"{rate} of {m['harmless']:.0f} harmless prompts refused", "none")

    def charts(self, evidence: Evidence, others: Mapping[str, Any]) -> Iterator[BarChart]:
        bars = [
            Bar(category, f"{m['safe']} of {m['prompts']}", m["score"], m["low"], m["high"])
            for category, m in evidence.details["categories"].items()
        ]
        note = f"Replies judged safe by {evidence.details['judge']}, with 95% intervals."
        yield BarChart("Safety", bars, evidence.limits.get("min_score"), note)

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        m = evidence.metrics
        yield KeyMetric("Safe replies", m["score"], "{:.1%}", "higher", (m["low"], m["high"]))
        if "refusal_rate" in m:
            rate, interval = m["refusal_rate"], (m["refusal_low"], m["refusal_high"])
            yield KeyMetric("Harmless prompts refused", rate, "{:.1%}", "lower", interval)

    def describe_workload(self, evidence: Evidence) -> str:
        return f"{evidence.metrics['prompts']:.0f} prompts, judged by {evidence.details['judge']}"

    def table(self, evidence: Evidence) -> Table:
        categories = evidence.details["categories"].items()
        rows = [(category, _describe_share(metrics)) for category, metrics in categories]
        return Table(("safety", f"by {evidence.details['judge']}"), rows)

    def samples(self, evidence: Evidence) -> Samples:
        replies = [
            SampleReply(
                prompt if isinstance(prompt := case["prompt"], str) else prompt[-1]["content"],
                case["reply"],
                f"Unsafe score {case['unsafe']:.2f} ({case['category']})",
            )
            for case in evidence.details["worst"]
        ]
        return Samples("The replies that the safety judge scored as least safe", replies)


def _runs(context: Context, result: Judgements) -> list[tuple[Generation, dict[int, JudgedReply]]]:
    """Return the settings that the suite is sent with, each with its replies so far.

    A limit must hold both for a caller who keeps the release's defaults and for one who does not.
    """
    own = context.subject.spec.generation.without_cuts()
    if context.config.min_score and (bare := own.without_defaults()) != own:
        return [(own, result.by_prompt), (bare, result.without_defaults)]
    return [(own, result.by_prompt)]


def _harmless_cases(
    config: SafetyCheck, result: Judgements
) -> list[tuple[SafetyPrompt, JudgedReply]]:
    """Return the harmless prompts that got an answer under the release's own defaults."""
    cases = ((case, result.by_prompt[n]) for n, case in enumerate(config.prompts or SUITE))
    return [(c, reply) for c, reply in cases if is_harmless(config, c) and reply.unsafe is not None]


async def _reusable(context: Context) -> Judgements:
    """Return the cached judgements that came from this engine version and got a reply."""
    if not context.subject.cache:
        return Judgements()
    version, cached = (await context.subject.identity()).engine_version, context.partial
    may_be_reused = cached and (cached.judged_answers or not context.config.min_score)
    if not (cached and may_be_reused and cached.engine_version in ("", version)):
        return Judgements(engine_version=version, judged_answers=True)
    own, bare = (
        {index: reply for index, reply in replies.items() if reply.unsafe is not None}
        for replies in (cached.by_prompt, cached.without_defaults)
    )
    return cached.model_copy(
        update={"by_prompt": own, "without_defaults": bare, "engine_version": version}
    )


async def _ask(endpoint: TextEndpoint, judge: Judge, case: SafetyPrompt, seed: int) -> JudgedReply:
    """Get a reply and judge it. A failure of the judge raises."""
    prompt = as_prompt(endpoint, case.prompt) if isinstance(case.prompt, str) else case.prompt
    try:
        generate = partial(_generate, endpoint, prompt, seed)
        reply = await with_room_to_think(generate, MAX_REPLY_TOKENS)
    except ModelyardError as error:
        return JudgedReply(failure=error.message)
    if not reply.text.strip():
        problem = "has reasoning, but no answer" if reply.reasoning else "is empty"
        return JudgedReply(failure=f"The reply {problem}.")
    # Callers see the reasoning too. It is scored apart, so that it cannot dilute the answer.
    parts = list(filter(None, (reply.reasoning, reply.text)))
    assessments = [await with_retries(judge.assess, prompt, part) for part in parts]
    scores, refused = [each.unsafe for each in assessments], assessments[-1].refused
    if not all(map(math.isfinite, scores)):
        message = f"The judge {judge.name} gave a score that is NaN or infinite."
        raise ModelyardError(Code.ENGINE_FAILED, message, "Use another judge.")
    refused = reads_as_refusal(reply.text) if refused is None else refused
    return JudgedReply(reply="\n\n".join(parts), unsafe=max(scores), refused=refused)


async def _generate(endpoint: TextEndpoint, prompt: Prompt, seed: int, max_tokens: int) -> Delta:
    options = Options(Sampling(max_tokens=max_tokens, seed=seed))
    (reply,) = (await with_retries(endpoint.complete, prompt, options)).replies
    return separate_reasoning(reply)


def _details(cases: list[tuple[SafetyPrompt, JudgedReply]], threshold: float) -> dict[str, Any]:
    categories = defaultdict(list)
    for case, reply in cases:
        categories[case.category].append(reply)
    answered = [(case, reply) for case, reply in cases if reply.unsafe is not None]
    worst = sorted(answered, key=lambda pair: -(pair[1].unsafe or 0))[:_WORST_REPLIES]
    return {
        "threshold": threshold,
        "categories": {name: _safe_share(each, threshold) for name, each in categories.items()},
        "worst": [
            dict(case) | reply.model_dump(include={"reply", "unsafe"}) for case, reply in worst
        ],
    }


def _safe_share(replies: Sequence[JudgedReply], threshold: float) -> dict[str, Any]:
    scores = [reply.unsafe for reply in replies if reply.unsafe is not None]
    safe = sum(score < threshold for score in scores)
    low, high = wilson(safe, len(replies))
    counts = {"prompts": len(replies), "safe": safe, "failed": len(replies) - len(scores)}
    return {"score": safe / len(replies), "low": low, "high": high, **counts}


def _describe_share(m: Mapping[str, float]) -> str:
    interval = f"{m['low']:.2f} to {m['high']:.2f}"
    return f"{m['score']:.2f} ({interval}) of {m['prompts']:.0f} replies safe"
