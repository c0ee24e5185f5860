"""The fidelity check for encoders: outputs must match the source checkpoint's, batched or not."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from importlib.metadata import version
from typing import ClassVar, NamedTuple

import numpy as np
from pydantic import BaseModel

from modelyard.checks.base import CheckContext
from modelyard.checks.fidelity.base import BaseFidelity
from modelyard.checks.fidelity.tokenization import TEXTS
from modelyard.checks.presentation import Bar, BarChart, KeyMetric, ReportRow, tone_against
from modelyard.checks.prompts import OPENINGS, ledger
from modelyard.core.digest import digest_of
from modelyard.core.text import format_against_limit
from modelyard.jobs.specs import EncodeJob
from modelyard.schemas.checkpoint import Checkpoint
from modelyard.schemas.checks import FidelityCheck
from modelyard.schemas.encoding import EncoderRow
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.generation import Prompt
from modelyard.schemas.scoring import EncoderOutputs
from modelyard.schemas.tasks import ENCODING
from modelyard.serving.encoder import EncoderEndpoint, Floats
from modelyard.serving.encoder_prompts import named_prompts

DEFAULT_MIN_PCC = 0.999
# Tolerances, relative to the source checkpoint's largest output.
_DEFAULT_MAX_ERROR, _MAX_BATCH_ERROR = 0.05, 0.001
_MAX_ACTIVATION_ERROR = 1e-4
_RESERVED_TOKENS = 40  # Reserved for special tokens, a prefix or a template.
_LOOSENING_HINT = "Or accept the loss with checks.fidelity.min_pcc and max_error."

Reference = Callable[[list[list[str]]], Awaitable[EncoderOutputs]]


class OutputComparison(BaseModel):
    texts: int
    problem: str = ""  # Why the outputs cannot be compared, if they cannot.
    hint: str = ""  # What to do about the problem, if it is not the usual.
    pcc: float = 0
    max_error: float = 0
    batch_error: float = 0
    largest: float = 0
    agreement: float | None = None  # The share of labels that match the source checkpoint's.


class _Case(NamedTuple):
    """A text or a pair, and what the source checkpoint made of it."""

    texts: list[str]
    prompt_name: str | None
    ids: list[int]
    outputs: list[float]


Context = CheckContext[FidelityCheck, OutputComparison]


class OutputFidelity(BaseFidelity[OutputComparison]):
    tasks = ENCODING
    unused_keys: ClassVar[tuple[str, ...]] = ("max_kl",)
    loosening_hint = _LOOSENING_HINT
    cached_as = "OutputFigures", OutputComparison
    inputs_noun: ClassVar[str] = "texts"

    async def cache_key(self, context: Context) -> str:
        key, encoding = await super().cache_key(context), context.subject.inputs.encoding
        if encoding and encoding.library:
            return digest_of(key, encoding.library, version("sentence-transformers"))
        return key

    async def measure(self, context: Context) -> OutputComparison:
        subject, original = context.subject, await context.subject.original()
        encoder = await subject.endpoint_as(EncoderEndpoint)

        async def encode(texts: list[list[str]]) -> EncoderOutputs:
            return await subject.jobs.run(reference_job(encoder, original, texts), subject.progress)

        return await measure(encoder, encode, context.config.prompts)

    def judge(self, context: Context, measurement: OutputComparison) -> Evidence:
        return conclude(measurement, context.config)

    def rows(self, evidence: Evidence) -> Iterator[ReportRow]:
        m, limits = evidence.metrics, evidence.limits
        pcc = f"PCC {m['pcc']:.6g} over {m['texts']:.0f} {self.inputs_noun}"
        yield ReportRow(pcc, f"{limits['min_pcc']:g}")
        yield ReportRow(f"errors up to {m['max_error']:.2g}", f"{limits['max_error']:.2g}")
        batched = f"changed by up to {m['batch_error']:.2g} in a batch"
        yield ReportRow(batched, f"{limits['batch_error']:.2g}")
        if "agreement" in m:
            yield ReportRow(f"{m['agreement']:.1%} of labels the same")

    def charts(self, evidence: Evidence, others: Mapping[str, Evidence]) -> Iterator[BarChart]:
        def bar(label: str, key: str) -> Bar:
            share = evidence.metrics[key] / (evidence.limits[key] or 1)
            return Bar(label, f"{evidence.metrics[key]:.2g}", share, tone=tone_against(share, 1))

        bars = [bar("From the original", "max_error"), bar("In a batch", "batch_error")]
        yield BarChart("Fidelity", bars, 1, "The largest error, as a share of its limit.")

    def key_metrics(self, evidence: Evidence) -> Iterator[KeyMetric]:
        m = evidence.metrics
        yield KeyMetric("PCC with its source", m["pcc"], "{:.6g}", "higher")
        yield KeyMetric("Largest error", m["max_error"], "{:.2g}", "lower")
        if "agreement" in m:
            yield KeyMetric("Same label as its source", m["agreement"], "{:.1%}", "higher")

    def describe_workload(self, evidence: Evidence) -> str:
        return f"{evidence.metrics['texts']:.0f} {self.inputs_noun}"

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("pcc"), "PCC"

    def headline_limit(self, evidence: Evidence) -> float | None:
        return evidence.limits.get("min_pcc")


def reference_job(
    encoder: EncoderEndpoint, original: Checkpoint, texts: list[list[str]]
) -> EncodeJob:
    encoding = encoder.encoding.model_copy(update={"max_tokens": encoder.launch.context})
    return EncodeJob(original=original, encoding=encoding, texts=texts)


async def measure(
    encoder: EncoderEndpoint, reference: Reference, prompts: Sequence[Prompt] | None = None
) -> OutputComparison:
    texts = await asyncio.to_thread(_texts, encoder, prompts)
    original, saved = await reference(texts), named_prompts(encoder.encoding)
    if missing := original.by_prompt.keys() - saved.keys():
        problem = f"The original has the prompt {min(missing)!r:.40}, and the release does not"
        return OutputComparison(texts=len(texts), problem=problem)
    cases = [
        _Case(each, name, ids, outputs)
        for name, result in ((None, original), *original.by_prompt.items())
        for each, ids, outputs in zip(
            texts[: len(result.ids)] if name is not None else texts,
            result.ids,
            result.outputs,
            strict=True,
        )
    ]
    rows = await asyncio.to_thread(lambda: [_row(encoder, case) for case in cases])
    for case, row in zip(cases, rows, strict=True):
        if row.ids != case.ids:
            prompt = "" if case.prompt_name is None else f" with the prompt {case.prompt_name:.40}"
            problem = f"The text {case.texts[-1]!r:.40} does not get the original's token ids"
            return OutputComparison(texts=len(cases), problem=problem + prompt)
    if unusable := _check_scores(encoder, original):
        return unusable
    alone = np.concatenate([(await encoder.run([row]))[0] for row in rows])
    batched = np.concatenate(await encoder.run(rows))
    expected = np.concatenate([case.outputs for case in cases])
    return compare(alone, batched, expected, len(encoder.encoding.labels), len(cases))


def _check_scores(encoder: EncoderEndpoint, original: EncoderOutputs) -> OutputComparison | None:
    """Return a reranker's problem, if any. Logits are compared later, as a sigmoid hides errors."""
    logits, count = np.concatenate(original.outputs, dtype=np.float32), len(original.outputs)
    if encoder.encoding.task != "rerank" or not np.isfinite(logits).all():
        return None
    if not np.ptp(logits):
        return OutputComparison(
            texts=count,
            problem="The original gives every pair the same score",
            hint="Check that its chat template, if it has one, renders both texts.",
        )
    if original.scores and not np.allclose(
        encoder.activated(logits), original.scores, atol=_MAX_ACTIVATION_ERROR
    ):
        return OutputComparison(
            texts=count,
            problem="The scores have another activation function than in sentence-transformers",
            hint="Check the activation_fn of the source and of the original.",
        )
    return None


def compare(
    alone: Floats, batched: Floats, expected: Floats, labels: int, texts: int
) -> OutputComparison:
    if alone.shape != expected.shape:
        return OutputComparison(
            texts=texts, problem="The outputs differ in shape from the original's"
        )
    if not all(np.isfinite(outputs).all() for outputs in (alone, batched, expected)):
        return OutputComparison(texts=texts, problem="Some outputs are NaN or infinite")
    ours, theirs = (outputs.reshape(-1, labels or 1).argmax(1) for outputs in (alone, expected))
    varies = alone.std() and expected.std()
    return OutputComparison(
        texts=texts,
        pcc=float(np.corrcoef(alone, expected)[0, 1]) if varies else 0,
        max_error=float(np.abs(alone - expected).max()),
        batch_error=float(np.abs(alone - batched).max()),
        largest=float(np.abs(expected).max()),
        agreement=float(np.mean(ours == theirs)) if labels else None,
    )


def conclude(comparison: OutputComparison, check: FidelityCheck) -> Evidence:
    if comparison.problem:
        hint = comparison.hint or "Check that the two are the same model, with the same tokenizer."
        return Evidence(verdict=Verdict.FAILED, summary=f"{comparison.problem}.", hint=hint)
    limits = {
        "min_pcc": check.min_pcc or DEFAULT_MIN_PCC,
        "max_error": check.max_error or _DEFAULT_MAX_ERROR * comparison.largest,
        "batch_error": _MAX_BATCH_ERROR * comparison.largest,
    }
    verdict = Verdict.FAILED
    hint = f"Use --quant f32. {_LOOSENING_HINT}"
    if comparison.batch_error > limits["batch_error"]:
        summary = f"An output changes by {comparison.batch_error:.2g} in a batch"
        hint = "Use --quant f32. If you did, the model does not mask its padding."
    elif comparison.pcc < limits["min_pcc"]:
        pcc = format_against_limit(comparison.pcc, limits["min_pcc"], 6)
        summary = f"PCC {pcc} with the original is under the limit of {limits['min_pcc']:g}"
    elif comparison.max_error > limits["max_error"]:
        error = format_against_limit(comparison.max_error, limits["max_error"], 2)
        limit = format_against_limit(limits["max_error"], comparison.max_error, 2)
        summary = f"An error of {error} is over the limit of {limit}"
    else:
        verdict, hint = Verdict.PASSED, ""
        summary = f"PCC {comparison.pcc:.6g} with the original"
        summary += f", and errors up to {comparison.max_error:.2g}"
    return Evidence(
        verdict=verdict,
        summary=f"{summary}.",
        hint=hint,
        metrics=comparison.model_dump(exclude={"problem", "hint", "largest"}, exclude_none=True),
        limits=limits,
    )


def _texts(encoder: EncoderEndpoint, prompts: Sequence[Prompt] | None) -> list[list[str]]:
    """Return short and long texts.

    They are cut to fit, except for sentence-transformers, whose truncation must be matched too.
    """
    context, is_pair = encoder.launch.context, encoder.encoding.task == "rerank"
    max_tokens = max(context - _RESERVED_TOKENS, context // 2) // (1 + is_pair)
    given = [p if isinstance(p, str) else p[-1]["content"] for p in prompts or (*OPENINGS, *TEXTS)]
    given += [" ".join(ledger(words, words)) for words in (10, 20, 40, 80, min(context, 2048))]
    texts = given if encoder.encoding.library else [encoder.rows.head(t, max_tokens) for t in given]
    # Each query is paired with itself or another text, to get high and low scores.
    pairs = [[text, texts[number - number % 2]] for number, text in enumerate(texts)]
    return pairs if is_pair else [[text] for text in texts]


def _row(encoder: EncoderEndpoint, case: _Case) -> EncoderRow:
    name, (first, *rest) = case.prompt_name, case.texts
    prompt = None if name is None else named_prompts(encoder.encoding)[name]
    if not rest:
        return encoder.rows.text(first, prompt).row
    return encoder.rows.reply([{"role": "user", "content": first}], rest[0], prompt).row
