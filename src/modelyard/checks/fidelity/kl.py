"""The fidelity of a generative model: its KL divergence from the source checkpoint.

The engine samples replies and the source checkpoint scores them. Sampling goes on until the
confidence interval is on one side of the limit, or a token budget is spent.
"""

import asyncio
import math
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from functools import partial

from pydantic import BaseModel

from modelyard.checks.base import CheckContext
from modelyard.checks.fidelity import sampling, tokenization
from modelyard.checks.fidelity.base import ORIGINAL_HINT, BaseFidelity
from modelyard.checks.fidelity.divergence import Estimate, divergence, per_token
from modelyard.checks.fidelity.sampling import Draw
from modelyard.checks.presentation import Bar, BarChart, KeyMetric, ReportRow, tone_against
from modelyard.checks.prompts import as_prompt, short_prompts
from modelyard.checks.subject import Subject
from modelyard.checks.workloads import gather_or_cancel
from modelyard.core.digest import digest_of
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Meter, Progress, subrange
from modelyard.core.text import format_against_limit, pluralize
from modelyard.jobs.specs import ScoreJob
from modelyard.schemas.checkpoint import Inputs
from modelyard.schemas.checks import DEFAULT_MAX_KL, FidelityCheck
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.generation import Prompt
from modelyard.schemas.policy import FidelityLimit
from modelyard.schemas.scoring import ScoringRequest, ScoringResult
from modelyard.schemas.spec import Generation, Spec
from modelyard.serving.engine_endpoint import EngineEndpoint
from modelyard.serving.text_endpoint import TextEndpoint

# For short and for long prompts: the tokens that are sampled first, and the most in all.
_TOKEN_BUDGETS = {"short": (1000, 8000), "long": (160, 1280)}
_MIN_SCORED_TOKENS = 16  # On short prompts. Engines give none for half of a character.
_SEGMENT_TOKENS = {"short": sampling.SHORT_REPLY, "long": 20}
_LOOSENING_HINT = "Or accept the loss with --max-kl."

Scorer = Callable[[ScoringRequest, Progress], Awaitable[ScoringResult]]
TokenCheck = Callable[[ScoringResult], Awaitable[tokenization.TokenFindings]]


class Segment(BaseModel):
    """What the bootstrap resamples: a short reply, or part of a long one."""

    tokens: int
    divergence: float
    from_base: float | None = None


class PromptGroup(BaseModel):
    pieces: list[Segment] = []
    asked: int = 0  # Prompts sent so far, so that further sampling uses new seeds.
    budget: int = 0  # Tokens requested so far.

    @property
    def tokens(self) -> int:
        return sum(segment.tokens for segment in self.pieces)

    @property
    def kl(self) -> Estimate:
        return per_token([p.divergence for p in self.pieces], [p.tokens for p in self.pieces])


class KlMeasurement(BaseModel):
    groups: dict[str, PromptGroup] = {}
    long_prompt_tokens: int = 0
    problems: list[str] = []  # Differences in tokenization, each of which fails the check.
    warnings: list[str] = []
    notes: list[str] = []
    has_nan: bool = False  # Whether a logprob was NaN, which ends the measurement.

    def tokens_needed(self, max_kl: float) -> dict[str, int]:
        """Return the further tokens to sample for each group: none, once the verdict is clear."""
        if self.has_nan:
            return {}
        if not self.groups:
            return {name: first for name, (first, _) in _TOKEN_BUDGETS.items()}
        if self.problems or any(group.kl.low > max_kl for group in self.groups.values()):
            return {}
        return {
            name: group.budget
            for name, group in self.groups.items()
            if group.kl.spans(max_kl) and group.budget < _TOKEN_BUDGETS[name][1]
        }


Context = CheckContext[FidelityCheck, KlMeasurement]


class KlFidelity(BaseFidelity[KlMeasurement]):
    unused_keys = ("min_pcc", "max_error")
    loosening_hint = _LOOSENING_HINT
    cached_as = "Figures", KlMeasurement

    def validate(
        self, config: FidelityCheck, limit: FidelityLimit, spec: Spec, inputs: Inputs
    ) -> None:
        has_limit = config.enabled and (config.max_kl or limit.max_kl)
        if has_limit and not (inputs.original or spec.original):
            message = "There is a limit on KL divergence, and no original to measure it from."
            raise ModelyardError(Code.INVALID_SPEC, message, ORIGINAL_HINT)

    async def is_complete(self, context: Context, cached: KlMeasurement) -> bool:
        return not cached.tokens_needed(_max_kl(context))

    async def measure(self, context: Context) -> KlMeasurement:
        endpoint = await context.subject.endpoint_as(EngineEndpoint)
        endpoint = endpoint.with_settings(Generation())
        return await self.sample(context, endpoint, partial(tokenization.compare, endpoint))

    async def sample(
        self, context: Context, endpoint: TextEndpoint, check_tokens: TokenCheck | None
    ) -> KlMeasurement:
        subject, original = context.subject, await context.subject.original()

        async def score(request: ScoringRequest, progress: Progress) -> ScoringResult:
            job = ScoreJob(original=original, question=request)
            result = await subject.run_reference(job, progress)
            subject.jobs.log(f"The original ran on {result.device or 'the CPU'}.")
            return result

        return await measure_kl(
            endpoint,
            score,
            _max_kl(context),
            subject.progress,
            check_tokens=check_tokens,
            prompts=context.config.prompts,
            sliding_window=subject.inputs.shape.sliding_window,
            resume=context.partial,
        )

    async def annotate(self, context: Context, measurement: KlMeasurement) -> KlMeasurement:
        """A release's own chat template changes no weight, so only its token ids are checked."""
        template = context.subject.spec.generation.chat_template
        problems = await self._template_problems(context.subject, template) if template else []
        return measurement.model_copy(update={"problems": problems}) if problems else measurement

    def judge(self, context: Context, measurement: KlMeasurement) -> Evidence:
        return judge_kl(measurement, _max_kl(context))

    def other_engine_may_pass(self, measurement: KlMeasurement) -> bool:
        return not measurement.problems

    def more_bits_may_pass(self, measurement: KlMeasurement) -> bool:
        return not measurement.problems

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        m, limit = evidence.metrics, f"{evidence.limits['max_kl']:g}"
        interval = f"{m['kl_low']:.2g} to {m['kl_high']:.2g}"
        yield ReportRow(f"KL {m['kl']:.2g} ({interval}) over {m['tokens']:,.0f} tokens", limit)
        long = f"KL {m['long_kl']:.2g} after {m['long_prompt_tokens']:,.0f}-token prompts"
        yield ReportRow(long, limit)
        if "base_kl" in m:
            yield ReportRow(f"KL {m['base_kl']:.2g} from the base model without the adapter")

    def charts(self, evidence: Evidence, others: Mapping[str, Evidence]) -> Iterator[BarChart]:
        m, limit = evidence.metrics, evidence.limits["max_kl"]

        def bar(label: str, key: str) -> Bar:
            low, high = m[f"{key}_low"], m[f"{key}_high"]
            return Bar(label, f"{m[key]:.2g}", m[key], low, high, tone_against(m[key], limit))

        bars = [bar("Short prompts", "kl"), bar("Long prompts", "long_kl")]
        note = "KL divergence from the source checkpoint, with 95% intervals."
        yield BarChart("Fidelity", bars, limit, note)

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        m = evidence.metrics
        for label, key in (("KL from its source", "kl"), ("KL on long prompts", "long_kl")):
            yield KeyMetric(label, m[key], "{:.2g}", "lower", (m[f"{key}_low"], m[f"{key}_high"]))

    def describe_workload(self, evidence: Evidence) -> str:
        return f"long prompts of {evidence.metrics['long_prompt_tokens']:,.0f} tokens"

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("kl"), "KL"

    def headline_limit(self, evidence: Evidence) -> float | None:
        return evidence.limits.get("max_kl")

    async def _template_problems(self, subject: Subject, template: str) -> list[str]:
        original, key, result = await subject.original(), "", None
        if subject.cache:
            artifact = (await subject.identity()).artifact
            key = digest_of(self.method_version, artifact, original.content, template)
            result = await subject.cache.get("TemplateProblems", key, tokenization.TemplateProblems)
        if not result:
            request = ScoringRequest(samples=[], chats=tokenization.CHATS, chat_template=template)
            job = ScoreJob(original=original, question=request)
            expected = await subject.jobs.run(job, subject.progress)
            endpoint = await subject.endpoint_as(EngineEndpoint)
            prompter = endpoint.with_settings(Generation(chat_template=template)).prompter
            result = tokenization.TemplateProblems(
                found=await asyncio.to_thread(tokenization.chat_problems, prompter, expected)
            )
            if subject.cache:
                await subject.cache.put("TemplateProblems", key, result)
        count = pluralize(len(result.found), "problem")
        subject.jobs.log(f"The release's own chat template was token-checked: {count}.")
        return result.found


def _max_kl(context: Context) -> float:
    return context.config.max_kl or DEFAULT_MAX_KL


async def measure_kl(
    endpoint: TextEndpoint,
    score: Scorer,
    max_kl: float,
    progress: Progress,
    *,
    check_tokens: TokenCheck | None,
    prompts: Sequence[Prompt] | None = None,
    sliding_window: int | None = None,
    resume: KlMeasurement | None = None,
) -> KlMeasurement:
    endpoint = endpoint.with_settings(Generation())
    result = resume.model_copy(deep=True) if resume else KlMeasurement()
    prompts = prompts or short_prompts(endpoint)
    short, prompt_warnings = await asyncio.to_thread(_prompts_that_fit, endpoint, prompts)
    result.long_prompt_tokens = length = sampling.long_prompt_length(endpoint, sliding_window)
    samplers = {
        "short": partial(sampling.draw_short, endpoint, short),
        "long": partial(sampling.draw_long, endpoint, length),
    }
    while needed := result.tokens_needed(max_kl):
        is_first_round = not result.groups
        meter = Meter(subrange(progress, 0, 0.45), sum(needed.values()), "sampling replies")
        groups = {name: result.groups.setdefault(name, PromptGroup()) for name in needed}
        # Together, so that the long reply is decoded in the same batches as the short ones.
        sampled = await gather_or_cancel(
            samplers[name](groups[name].asked, count, meter) for name, count in needed.items()
        )
        drawn: list[tuple[str, Draw]] = []
        for (name, count), draws in zip(needed.items(), sampled, strict=True):
            group = groups[name]
            group.asked, group.budget = group.asked + len(draws), group.budget + count
            drawn += [(name, draw) for draw in draws if draw.logprobs]

        request = ScoringRequest(
            samples=[draw.sample for _, draw in drawn],
            chats=tokenization.CHATS if is_first_round and endpoint.task == "chat" else [],
            texts=tokenization.TEXTS if is_first_round else [],
        )
        scores = await score(request, subrange(progress, 0.45, 1))
        for index, (name, draw) in enumerate(drawn):
            base = scores.base_logprobs[index] if scores.base_logprobs else None
            segments = _segments(draw, scores.logprobs[index], base, _SEGMENT_TOKENS[name])
            if any(math.isnan(each.divergence + (each.from_base or 0)) for each in segments):
                return KlMeasurement(has_nan=True)
            result.groups[name].pieces += segments
        short_tokens = result.groups["short"].tokens
        if short_tokens < _MIN_SCORED_TOKENS or not result.groups["long"].tokens:
            message = f"The engine gave {'too few' if short_tokens else 'no'} log probabilities."
            raise ModelyardError(Code.ENGINE_FAILED, message, "Use a newer llama.cpp.")
        if is_first_round:
            result.warnings = prompt_warnings
        if is_first_round and check_tokens:
            result.problems, token_warnings, result.notes = await check_tokens(scores)
            result.warnings += token_warnings
    return result


def _segments(
    draw: Draw, original: list[float], base: list[float] | None, size: int
) -> list[Segment]:
    parts = (slice(start, start + size) for start in range(0, len(original), size))
    return [
        Segment(
            tokens=count,
            divergence=divergence(draw.logprobs[part], original[part]),
            from_base=divergence(draw.logprobs[part], base[part]) if base else None,
        )
        for part in parts
        if (count := sum(logprob is not None for logprob in draw.logprobs[part]))
    ]


def _prompts_that_fit(
    endpoint: TextEndpoint, prompts: Sequence[Prompt]
) -> tuple[list[Prompt], list[str]]:
    """Return the prompts that fit the context, and a warning about any that do not."""
    prompts = [as_prompt(endpoint, p) if isinstance(p, str) else p for p in prompts]
    max_length = endpoint.launch.context - sampling.SHORT_REPLY // 4
    fitting = [prompt for prompt in prompts if endpoint.length_of(prompt) <= max_length]
    if not fitting:
        raise ModelyardError(
            Code.CONTEXT_EXCEEDED,
            f"No prompt for verification fits the context of {endpoint.launch.context:,} tokens.",
            "Give shorter prompts, or a larger context.",
        )
    dropped = len(prompts) - len(fitting)
    return fitting, [f"{pluralize(dropped, 'prompt')} did not fit the context."] if dropped else []


def judge_kl(measurement: KlMeasurement, max_kl: float) -> Evidence:
    if measurement.has_nan:
        summary = "Some log probabilities are NaN, so the KL divergence cannot be measured."
        hint = "Check the weights for NaN, and the engine for an overflow."
        return Evidence(verdict=Verdict.FAILED, summary=summary, hint=hint)
    short, long = measurement.groups["short"], measurement.groups["long"]
    kl, long_kl, adapter_gain = short.kl, long.kl, _adapter_gain(short)
    metrics = {
        "kl": kl.mean,
        "kl_low": kl.low,
        "kl_high": kl.high,
        "tokens": short.tokens,
        "long_kl": long_kl.mean,
        "long_kl_low": long_kl.low,
        "long_kl_high": long_kl.high,
        "long_tokens": long.tokens,
        "long_prompt_tokens": measurement.long_prompt_tokens,
    } | ({"base_kl": kl.mean + adapter_gain.mean} if adapter_gain else {})
    problems, warnings = measurement.problems, list(measurement.warnings)
    if adapter_gain and adapter_gain.spans(0):
        warnings.append(
            "The adapter changes too little on these prompts to show that it was merged."
        )
    if not problems and kl.low <= max_kl and (kl.spans(max_kl) or long_kl.spans(max_kl)):
        warnings.append("The interval still spans the limit, so the estimate alone decided.")

    verdict, over = Verdict.FAILED, f"is over the limit of {max_kl:g}."
    if problems:
        summary = f"Its token ids differ from the original's. {problems[0].rstrip('.')}."
        hint = "Check that both have the same tokenizer, chat template and end tokens."
    elif adapter_gain and adapter_gain.high < 0:
        summary = (
            f"It is closer to the base model alone (KL {metrics['base_kl']:.2g}) "
            f"than to the base model with the adapter (KL {kl.mean:.2g})."
        )
        hint = "The adapter is not in these weights. Release the adapter's own folder."
    elif kl.mean > max_kl:
        summary = f"KL {format_against_limit(kl.mean, max_kl, 2)} from the original {over}"
        hint = f"Use more bits, with --quant q8_0 or bf16. {_LOOSENING_HINT}"
    elif long_kl.mean > max_kl:
        summary = f"KL {format_against_limit(long_kl.mean, max_kl, 2)} on long prompts {over}"
        hint = "Use more bits. If that does not help, check the RoPE and sliding window settings."
    else:
        verdict, hint = Verdict.PASSED, ""
        summary = f"KL {kl.mean:.2g} from the original, {long_kl.mean:.2g} on long prompts."
    return Evidence(
        verdict=verdict,
        summary=summary,
        hint=hint,
        metrics=metrics,
        limits={"max_kl": max_kl},
        warnings=warnings,
        notes=measurement.notes,
        details={"token_problems": problems} if problems else {},
    )


def _adapter_gain(group: PromptGroup) -> Estimate | None:
    """Return how much closer the artifact is to base plus adapter than to the base alone."""
    gains = [p.from_base - p.divergence for p in group.pieces if p.from_base is not None]
    return per_token(gains, [segment.tokens for segment in group.pieces]) if gains else None
