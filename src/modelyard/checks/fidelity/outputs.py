"""The fidelity check for encoders: outputs must match the source checkpoint's, batched or not."""

import asyncio
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from typing import ClassVar

import numpy as np
from pydantic import BaseModel

from modelyard.checks.base import CheckContext
from modelyard.checks.fidelity.base import BaseFidelity
from modelyard.checks.fidelity.tokenization import TEXTS
from modelyard.checks.presentation import Bar, BarChart, ReportRow, tone_against
from modelyard.checks.prompts import OPENINGS, ledger
from modelyard.core.text import format_against_limit
from modelyard.jobs.specs import EncodeJob
from modelyard.schemas.checks import FidelityCheck
from modelyard.schemas.encoding import EncoderRow
from modelyard.schemas.evidence import Evidence, Verdict
from modelyard.schemas.generation import Prompt
from modelyard.schemas.scoring import EncoderOutputs
from modelyard.schemas.tasks import ENCODING
from modelyard.serving.encoder import EncoderEndpoint, Floats

DEFAULT_MIN_PCC = 0.999
# Tolerances, relative to the source checkpoint's largest output.
_DEFAULT_MAX_ERROR, _MAX_BATCH_ERROR = 0.05, 0.001
_RESERVED_TOKENS = 40  # Reserved for special tokens, a prefix or a template.

Reference = Callable[[list[list[str]]], Awaitable[EncoderOutputs]]


class OutputComparison(BaseModel):
    texts: int
    problem: str = ""  # Why the outputs cannot be compared, if they cannot.
    pcc: float = 0
    max_error: float = 0
    batch_error: float = 0
    largest: float = 0
    agreement: float | None = None  # The share of labels that match the source checkpoint's.


Context = CheckContext[FidelityCheck, OutputComparison]


class OutputFidelity(BaseFidelity[OutputComparison]):
    tasks = ENCODING
    unused_keys: ClassVar[tuple[str, ...]] = ("max_kl",)
    cached_as = "OutputFigures", OutputComparison
    inputs_noun: ClassVar[str] = "texts"

    async def measure(self, context: Context) -> OutputComparison:
        subject, original = context.subject, await context.subject.original()
        encoder = await subject.endpoint_as(EncoderEndpoint)

        async def encode(texts: list[list[str]]) -> EncoderOutputs:
            job = EncodeJob(original=original, encoding=encoder.encoding, texts=texts)
            return await subject.jobs.run(job, subject.progress)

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

    def headline(self, evidence: Evidence) -> tuple[float | None, str]:
        return evidence.metrics.get("pcc"), "PCC"


async def measure(
    encoder: EncoderEndpoint, reference: Reference, prompts: Sequence[Prompt] | None = None
) -> OutputComparison:
    texts = await asyncio.to_thread(_texts, encoder, prompts)
    rows = await asyncio.to_thread(lambda: [_row(encoder, each) for each in texts])
    original = await reference(texts)
    for each, row, ids in zip(texts, rows, original.ids, strict=True):
        if row.ids != ids:
            problem = f"The text {each[-1]!r:.40} does not get the original's token ids"
            return OutputComparison(texts=len(texts), problem=problem)
    alone = np.concatenate([(await encoder.run([row]))[0] for row in rows])
    batched = np.concatenate(await encoder.run(rows))
    expected = np.concatenate(original.outputs)
    return compare(alone, batched, expected, len(encoder.encoding.labels), len(texts))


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
        hint = "Check that the two are the same model, with the same tokenizer."
        return Evidence(verdict=Verdict.FAILED, summary=f"{comparison.problem}.", hint=hint)
    limits = {
        "min_pcc": check.min_pcc or DEFAULT_MIN_PCC,
        "max_error": check.max_error or _DEFAULT_MAX_ERROR * comparison.largest,
        "batch_error": _MAX_BATCH_ERROR * comparison.largest,
    }
    verdict = Verdict.FAILED
    hint = "Use --quant f32, or accept the loss with checks.fidelity.min_pcc and max_error."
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
        metrics=comparison.model_dump(exclude={"problem", "largest"}, exclude_none=True),
        limits=limits,
    )


def _texts(encoder: EncoderEndpoint, prompts: Sequence[Prompt] | None) -> list[list[str]]:
    """Return short and long texts, cut to fit, since the two sides may truncate differently."""
    context, is_pair = encoder.launch.context, encoder.encoding.task == "rerank"
    max_tokens = max(context - _RESERVED_TOKENS, context // 2) // (1 + is_pair)
    given = [p if isinstance(p, str) else p[-1]["content"] for p in prompts or (*OPENINGS, *TEXTS)]
    given += [" ".join(ledger(words, words)) for words in (10, 20, 40, 80, min(context, 2048))]
    texts = [encoder.rows.head(text, max_tokens) for text in given]
    # Each query is paired with itself or another text, to get high and low scores.
    pairs = [[text, texts[number - number % 2]] for number, text in enumerate(texts)]
    return pairs if is_pair else [[text] for text in texts]


def _row(encoder: EncoderEndpoint, texts: list[str]) -> EncoderRow:
    if len(texts) == 1:
        return encoder.rows.text(texts[0]).row
    return encoder.rows.reply([{"role": "user", "content": texts[0]}], texts[1]).row
