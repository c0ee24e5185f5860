"""Fidelity: does the served model behave as the original checkpoint does?

`measure` gathers figures, which can be kept. `judge` turns figures and a limit into a verdict.
"""

import asyncio
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from pydantic import BaseModel

from modelyard.checks import tokens
from modelyard.checks.divergence import Estimate, divergence, per_token
from modelyard.checks.prompts import as_prompt, long_prompt, short_prompts
from modelyard.domain.errors import Code, ModelyardError
from modelyard.domain.evidence import Evidence, Verdict
from modelyard.domain.generation import Options, Prompt, Sampling
from modelyard.domain.progress import Meter, Progress, part_of
from modelyard.domain.reference import Answer, Question, Sample
from modelyard.domain.text import counted
from modelyard.serving.endpoint import Endpoint

# Part of the key that figures are kept by. Raise it when they would come out otherwise.
METHOD_VERSION = 1
REPLY_TOKENS = 64
LONG_PROMPT_TOKENS = 1024
# How many tokens each kind of prompt starts with, and the most that it goes on to.
_TOKENS = {"short": (1000, 8000), "long": (160, 1280)}

Reference = Callable[[Question, Progress], Awaitable[Answer]]


class Scored(BaseModel):
    """One reply."""

    tokens: int
    divergence: float
    from_base: float | None = None


class Group(BaseModel):
    replies: list[Scored] = []
    asked: int = 0  # prompts sent so far, so that more sampling brings new replies
    budget: int = 0  # tokens asked for so far

    @property
    def kl(self) -> Estimate:
        return per_token([r.divergence for r in self.replies], [r.tokens for r in self.replies])


class Figures(BaseModel):
    groups: dict[str, Group] = {}
    long_prompt_tokens: int = 0
    problems: list[str] = []
    warnings: list[str] = []

    def wanted(self, max_kl: float) -> dict[str, int]:
        """The further tokens to sample for each kind of prompt: none, once the verdict is clear."""
        if not self.groups:
            return {kind: first for kind, (first, _) in _TOKENS.items()}
        if self.problems or any(group.kl.low > max_kl for group in self.groups.values()):
            return {}
        return {
            kind: group.budget
            for kind, group in self.groups.items()
            if group.kl.spans(max_kl) and group.budget < _TOKENS[kind][1]
        }


async def measure(
    endpoint: Endpoint,
    reference: Reference,
    max_kl: float,
    progress: Progress,
    *,
    prompts: Sequence[Prompt] | None = None,
    sliding_window: int | None = None,
    so_far: Figures | None = None,
) -> Figures:
    endpoint = endpoint.without_settings()
    figures = so_far.model_copy(deep=True) if so_far else Figures()
    short, left_out = _fitting(endpoint, prompts or short_prompts(endpoint))
    # A lost sliding window shows only past the window.
    length = max(LONG_PROMPT_TOKENS, (sliding_window or 0) + 256)
    figures.long_prompt_tokens = length = min(length, endpoint.launch.context - REPLY_TOKENS - 1)
    makers: dict[str, Callable[[int], Prompt]] = {
        "short": lambda number: short[number % len(short)],
        "long": lambda number: long_prompt(endpoint, length, seed=number),
    }
    while wanted := figures.wanted(max_kl):
        is_first = not figures.groups
        meter = Meter(part_of(progress, 0, 0.45), sum(wanted.values()), "sampling replies")
        drawn = [
            (kind, draw)
            for kind, count in wanted.items()
            for draw in await _sample(
                endpoint, makers[kind], figures.groups.setdefault(kind, Group()), count, meter
            )
        ]
        question = Question(
            samples=[draw.sample for _, draw in drawn],
            chats=tokens.CHATS * (is_first and endpoint.task == "chat"),
            texts=tokens.TEXTS * is_first,
        )
        answer = await reference(question, part_of(progress, 0.45, 1))
        for index, (kind, draw) in enumerate(drawn):
            base = answer.base_logprobs[index] if answer.base_logprobs else None
            figures.groups[kind].replies.append(draw.scored(answer.logprobs[index], base))
        if is_first:
            figures.problems = await tokens.problems(endpoint, answer)
            figures.warnings = left_out + await tokens.warnings(endpoint, answer)
    return figures


@dataclass
class _Draw:
    sample: Sample
    logprobs: list[float | None]

    @property
    def tokens(self) -> int:
        return sum(logprob is not None for logprob in self.logprobs)

    def scored(self, original: list[float], base: list[float] | None) -> Scored:
        return Scored(
            tokens=self.tokens,
            divergence=divergence(self.logprobs, original),
            from_base=divergence(self.logprobs, base) if base else None,
        )


async def _sample(
    endpoint: Endpoint, make: Callable[[int], Prompt], group: Group, wanted: int, meter: Meter
) -> list[_Draw]:
    """At temperature 1 with every filter off, so that tokens come from the engine's own odds."""

    async def draw(number: int) -> _Draw:
        sampling = Sampling(temperature=1, max_tokens=REPLY_TOKENS, seed=number)
        prompt = await asyncio.to_thread(make, number)
        completion = await endpoint.complete(
            prompt, Options(sampling, logprobs=0, every_token=True)
        )
        listed = completion.replies[0].tokens
        meter.advance(len(listed))
        sample = Sample(prompt=completion.prompt, reply=[token.id for token in listed])
        return _Draw(sample, [token.logprob for token in listed])

    draws: list[_Draw] = []
    most = wanted // 8  # a model that hardly speaks must not be asked for ever
    while (missing := wanted - sum(d.tokens for d in draws)) > 0 and len(draws) < most:
        count = min(endpoint.launch.slots, -(-missing // REPLY_TOKENS))
        draws += await asyncio.gather(*map(draw, range(group.asked, group.asked + count)))
        group.asked += count
    group.budget += wanted
    if not (draws := [d for d in draws if d.tokens]):
        raise ModelyardError(
            Code.ENGINE_FAILED, "The engine gave no log probabilities.", "Use a newer llama.cpp."
        )
    return draws


def _fitting(endpoint: Endpoint, prompts: Sequence[Prompt]) -> tuple[list[Prompt], list[str]]:
    prompts = [as_prompt(endpoint, p) if isinstance(p, str) else p for p in prompts]
    room = endpoint.launch.context - REPLY_TOKENS // 4
    fitting = [prompt for prompt in prompts if len(endpoint.prompter.encode(prompt)) <= room]
    if not fitting:
        raise ModelyardError(
            Code.CONTEXT_EXCEEDED,
            f"No prompt for verification fits the context of {endpoint.launch.context:,} tokens.",
            "Give shorter prompts, or a larger context.",
        )
    lost = len(prompts) - len(fitting)
    return fitting, [f"{counted(lost, 'prompt')} did not fit the context."] * bool(lost)


def judge(figures: Figures, max_kl: float) -> Evidence:
    short, long = figures.groups["short"], figures.groups["long"]
    kl, long_kl, nearer = short.kl, long.kl, _nearer_than_base(short)
    metrics = {
        "kl": kl.mean,
        "kl_low": kl.low,
        "kl_high": kl.high,
        "tokens": sum(reply.tokens for reply in short.replies),
        "long_kl": long_kl.mean,
        "long_kl_low": long_kl.low,
        "long_kl_high": long_kl.high,
        "long_tokens": sum(reply.tokens for reply in long.replies),
        "long_prompt_tokens": figures.long_prompt_tokens,
    } | ({"base_kl": kl.mean + nearer.mean} if nearer else {})
    warnings = list(figures.warnings)
    if nearer and nearer.spans(0):
        warnings.append(
            "The adapter changes too little on these prompts to show that it was merged."
        )
    if not figures.problems and kl.low <= max_kl and (kl.spans(max_kl) or long_kl.spans(max_kl)):
        warnings.append("The interval still spans the limit, so the estimate alone decided.")

    summary = f"KL {kl.mean:.2g} from the original, {long_kl.mean:.2g} on long prompts"
    hint = ""
    if figures.problems:
        summary = f"Its tokens are not the original's. {figures.problems[0].rstrip('.')}"
        hint = "Check that both have the same tokenizer, chat template and end tokens."
    elif nearer and nearer.high < 0:
        summary = f"It is nearer the bare base (KL {metrics['base_kl']:.2g}) than base plus adapter ({kl.mean:.2g})"
        hint = "The adapter is not in these weights; release the adapter's own folder."
    elif kl.mean > max_kl:
        summary = f"KL {kl.mean:.2g} from the original is over the limit of {max_kl:g}"
        hint = "Use more bits (--quant q8_0 or bf16), or accept the loss with --max-kl."
    elif long_kl.mean > max_kl:
        summary = f"KL {long_kl.mean:.2g} on long prompts is over the limit of {max_kl:g}"
        hint = "Use more bits; if that does not help, check the RoPE and sliding window settings."
    return Evidence(
        verdict=Verdict.FAILED if hint else Verdict.PASSED,
        summary=f"{summary}.",
        hint=hint,
        metrics=metrics,
        limits={"max_kl": max_kl},
        warnings=warnings,
        details={"token_problems": figures.problems} if figures.problems else {},
    )


def _nearer_than_base(group: Group) -> Estimate | None:
    """By how much the artifact is nearer base plus adapter than the bare base."""
    gaps = [r.from_base - r.divergence for r in group.replies if r.from_base is not None]
    return per_token(gaps, [reply.tokens for reply in group.replies]) if gaps else None
