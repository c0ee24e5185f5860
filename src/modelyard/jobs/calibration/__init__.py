"""Calibrated quantization: choosing a GGUF file's weights by what the model does on real text."""

from collections import Counter
from pathlib import Path

import torch
from gguf import GGMLQuantizationType as Type

from modelyard.core.errors import Code, ModelyardError
from modelyard.core.progress import Meter, Progress, keep_alive, subrange
from modelyard.core.text import pluralize
from modelyard.jobs.calibration import importance, mixture
from modelyard.jobs.calibration.blocks import CODE_RANGES
from modelyard.jobs.calibration.sequential import SequentialQuantizer
from modelyard.jobs.calibration.source import SourceModel
from modelyard.jobs.calibration.text import continue_prompts, encode_prompts
from modelyard.jobs.reference import prepare_transformers
from modelyard.jobs.reference.tokenizers import load_tokenizers
from modelyard.packaging.gguf.writer import GgufEntry, require_encodable
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.to_gguf import ROUNDING, Calibrated
from modelyard.packaging.weights import CheckedWeights
from modelyard.schemas.calibration import K_QUANTS, MIXED_QUANTS, TEXT_SIZES, CalibrationPlan


def calibrate(
    view: CheckpointView,
    plan: CalibrationPlan,
    quant: str,
    weights: CheckedWeights,
    entries: list[GgufEntry],
    scratch: Path,
    progress: Progress,
) -> Calibrated:
    """Calibrate the tensors that `entries` would round, and leave the results in `scratch`."""
    prepare_transformers()
    require_encodable(entries, keep_alive(progress))

    def run_on(device: str) -> Calibrated:
        try:
            source = SourceModel(view, weights, device)
        except ModelyardError as error:
            if not error.is_a(Code.UNSUPPORTED):
                raise
            return Calibrated(entries, ROUNDING, [f"It was not calibrated. {error.message}"])
        run = _CalibrationRun(source, view, plan, entries, scratch, subrange(progress, 0, 0.3))
        return run.quantize(quant, subrange(progress, 0.3, 1))

    if plan.on_gpu:
        reason = "torch cannot use it"
        try:
            if torch.cuda.is_available():
                return run_on("cuda")
        except RuntimeError as error:  # such as running out of GPU memory
            reason = f"{error!s:.300}"
        print(f"Calibrating on the CPU instead of the GPU: {reason}", flush=True)
    return run_on("cpu")


class _CalibrationRun:
    def __init__(
        self,
        source: SourceModel,
        view: CheckpointView,
        plan: CalibrationPlan,
        entries: list[GgufEntry],
        scratch: Path,
        progress: Progress,
    ) -> None:
        """Generate the calibration text."""
        self._source, self._plan, self._scratch = source, plan, scratch
        self._entries = {entry.name: entry for entry in entries}
        sequences, self._held_out, length = TEXT_SIZES[plan.method]
        length = min(length, source.weights.architecture.shape().usual_context)
        _, tokenizer = load_tokenizers(view.folder)
        starts = encode_prompts(tokenizer, plan.prompts, sequences, length)
        self._text = continue_prompts(source.model, starts, length, source.device, progress)
        self._fitted_ids = self._text.ids[: sequences - self._held_out]
        self._warnings: list[str] = []
        if plan.why_not_gptq:
            self._warnings.append(
                f"It was calibrated with importance weights alone, because {plan.why_not_gptq}. "
                "Set calibration.method=gptq to use it anyway."
            )
        if plan.has_own_prompts and len(plan.prompts) > sequences:
            self._warnings.append(
                f"Calibration used {sequences} of the {len(plan.prompts):,} prompts, evenly spaced."
            )

    def quantize(self, quant: str, progress: Progress) -> Calibrated:
        file, method, detail = None, "importance weights", ""
        if quant in K_QUANTS:
            measured = importance.collect_importance(self._source, self._fitted_ids, progress)
            file = self._scratch / "imatrix.gguf"
            importance.write_importance_matrix(file, measured, self._fitted_ids)
        elif self._plan.method == "importance":
            self._weigh(self._names(experts=False) + self._names(experts=True), progress)
        else:
            method, detail = "GPTQ", self._gptq(quant, progress)
        prompts = "your prompts" if self._plan.has_own_prompts else "the built-in prompts"
        text = f"{self._fitted_ids.numel():,} tokens of {prompts} and the model's replies"
        summary = f"{method}, on {text}{detail}"
        return Calibrated(list(self._entries.values()), summary, self._warnings, file)

    def _gptq(self, quant: str, progress: Progress) -> str:
        """Quantize the matrices, and return what the summary should add."""
        detail = ""
        if experts := self._names(experts=True):  # An expert sees too few tokens for a Hessian.
            if quant in MIXED_QUANTS:
                self._entries |= {n: self._entries[n]._replace(type=Type.Q5_0) for n in experts}
            self._weigh(experts, subrange(progress, 0, 0.4))
            detail, progress = "; importance weights for the experts", subrange(progress, 0.4, 1)
        types = {name: self._entries[name].type for name in self._names(experts=False)}
        if quant not in MIXED_QUANTS:
            self._run_pass(types, progress)
            return detail
        assert self._plan.max_kl
        self._mix(types, MIXED_QUANTS[quant] * self._plan.max_kl, progress)
        counts = Counter(self._entries[name].type.name.lower() for name in (*types, *experts))
        shares = (f"{pluralize(n, 'tensor')} in {type}" for type, n in sorted(counts.items()))
        return f"{detail}; {', '.join(shares)}" if counts else detail

    def _mix(self, types: dict[str, Type], target: float, progress: Progress) -> None:
        """Quantize to q4_0. If that misses the target, do so again with more bits where needed."""
        kl, errors = self._run_pass(types, subrange(progress, 0, 0.42))
        if kl <= target:
            return
        measuring = subrange(progress, 0.42, 0.58)
        sensitivity = mixture.measure_sensitivity(self._source, self._fitted_ids, measuring)
        damage = {name: errors[name] * sensitivity[name] for name in types}
        sizes = {name: self._entries[name].tensor.size for name in types}
        self._run_pass(
            mixture.allocate_bits(damage, sizes, target / kl), subrange(progress, 0.58, 1)
        )

    def _run_pass(
        self, types: dict[str, Type], progress: Progress
    ) -> tuple[float, dict[str, float]]:
        quantizer = SequentialQuantizer(
            self._source, self._text, self._held_out, types, self._save, progress
        )
        kl = quantizer.run()
        print(f"KL divergence on held-out calibration text: {kl:.2g}.", flush=True)
        return kl, quantizer.errors

    def _weigh(self, names: list[str], progress: Progress) -> None:
        measuring = subrange(progress, 0, 0.6)
        measured = importance.collect_importance(self._source, self._fitted_ids, measuring)
        entries = [self._entries[name] for name in names]
        meter = Meter(subrange(progress, 0.6, 1), sum(entry.tensor.size for entry in entries))
        for entry in entries:
            data = importance.quantize_weighted(entry, measured[entry.name], meter)
            self._save(entry.name, entry.type, data)

    def _names(self, *, experts: bool) -> list[str]:
        """Return the tensors to calibrate, without any that fell back to another type."""
        projections = (each for each in self._source.projections if each.has_experts == experts)
        names = (weight.name for projection in projections for weight in projection.weights)
        return [name for name in names if self._entries[name].type in CODE_RANGES]

    def _save(self, name: str, type: Type, data: bytes) -> None:
        (file := self._scratch / name).write_bytes(data)
        self._entries[name] = self._entries[name]._replace(type=type, encoded=file)
