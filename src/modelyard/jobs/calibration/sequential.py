"""Quantizes every matrix during one forward pass, each just before the pass uses it.

The batch holds the text twice. Its first half runs on the source weights, and its second half on
the weights quantized so far. So each matrix is fitted to give the source model's outputs from the
quantized model's inputs, which cancels part of the error of the layers before it. Only one
matrix and one layer's activations are in memory at a time.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor

from modelyard.core.progress import Meter, Progress
from modelyard.jobs.calibration.blocks import BLOCK
from modelyard.jobs.calibration.gptq import Hessian
from modelyard.jobs.calibration.source import Interceptor, Projection, SourceModel, intercepted
from modelyard.jobs.calibration.text import CalibrationText, require_finite, token_weights
from modelyard.packaging.architectures.base import WeightMapping
from modelyard.packaging.gguf.quantize import encode

_CORRECTION = 0.5  # The share of the least-squares correction to apply. All of it overfits.
_MAX_SCORED_TOKENS = 768  # limits the memory of logits
# The matrices whose output is added to the residual stream, and the norm that reads it before them.
_RESIDUAL_NORMS = {"attn_output": "attn_norm", "ffn_down": "ffn_norm"}

Save = Callable[[str, Type, bytes], None]


class _Inputs(NamedTuple):
    """The statistics of one input, which several matrices may share."""

    tensor: Tensor
    quantized: Tensor  # the quantized model's tokens, each multiplied by its weight
    token_weights: Tensor
    hessian: Hessian
    drift: Tensor  # (source inputs - quantized inputs)ᵀ quantized inputs


class SequentialQuantizer:
    """One pass over `text`, whose last `held_out` sequences are only scored."""

    def __init__(
        self,
        source: SourceModel,
        text: CalibrationText,
        held_out: int,
        types: dict[str, Type],
        save: Save,
        progress: Progress,
    ) -> None:
        self.errors: dict[str, float] = {}  # Each matrix's squared output error, for each token.
        self._source, self._text, self._types, self._save = source, text, types, save
        self._fitted_tokens = text.ids[: len(text.ids) - held_out].numel()
        self._projections = [p for p in source.projections if p.weights[0].name in types]
        sizes = (np.prod(w.shape) / len(p.weights) for p in self._projections for w in p.weights)
        self._meter = Meter(progress, float(sum(sizes)))
        self._inputs: _Inputs | None = None
        self._residual_drift = torch.empty(0)

    def run(self) -> float:
        """Save each matrix in `types`. Return KL(quantized || source) on the held-out text."""
        interceptors: dict[Any, Interceptor] = {}
        for projection in self._projections:
            norm = self._norm_before(projection.weights[0])
            interceptors[projection.module] = partial(self._project, projection, bool(norm))
            if norm:
                interceptors[norm] = self._note_residual
        ids, scored = self._text.ids, self._scored_positions()
        with intercepted(interceptors):
            logits = self._source.logits(
                ids.repeat(2, 1), torch.cat([scored, scored + ids.numel()])
            )
        source, quantized = require_finite(logits).log_softmax(-1).chunk(2)
        return float((quantized - source).mul_(quantized.exp()).sum(-1).mean())

    def _scored_positions(self) -> Tensor:
        """Return held-out positions, preferring those that predict a token the model sampled."""
        is_sampled = self._text.is_sampled.roll(-1, 1).flatten()[self._fitted_tokens :]
        (found,) = torch.where(is_sampled | ~is_sampled.any())
        return self._fitted_tokens + found[:: -(-len(found) // _MAX_SCORED_TOKENS)]

    def _norm_before(self, weight: WeightMapping) -> Any:
        """Return the norm whose input is the residual stream that this matrix adds to directly."""
        block, _, name = weight.name.removesuffix(".weight").rpartition(".")
        has_output_norms = self._source.module_of(f"{block}.post_ffw_norm.weight")
        if has_output_norms or name not in _RESIDUAL_NORMS:
            return None
        return self._source.module_of(f"{block}.{_RESIDUAL_NORMS[name]}.weight")

    def _note_residual(self, forward: Any, hidden: Tensor) -> Any:
        source, quantized = self._halves(hidden)
        multiplier = getattr(self._source.weights.architecture, "residual_multiplier", 1)
        self._residual_drift = (source - quantized) / multiplier
        return forward(hidden)

    def _project(
        self, projection: Projection, adds_to_residual: bool, forward: Any, inputs: Tensor
    ) -> Tensor:
        statistics = self._statistics(inputs, self._source.input_order(projection.weights[0]))
        parts = (self._quantize(w, statistics, adds_to_residual) for w in projection.weights)
        matrix = torch.stack(list(parts)).sum(0)
        source, quantized = inputs.chunk(2)
        bias = forward(inputs.new_zeros(1, inputs.shape[-1]))[0]
        return torch.cat([forward(source), torch.nn.functional.linear(quantized, matrix, bias)])

    def _statistics(self, inputs: Tensor, order: Tensor) -> _Inputs:
        if self._inputs and self._inputs.tensor is inputs:
            return self._inputs
        self._inputs = None  # Free the last statistics first.
        source, quantized = self._halves(inputs)
        factors = token_weights(source)
        weighted = quantized * factors
        drift = require_finite((source - quantized).mul_(factors).T @ weighted / len(weighted))
        if not order.equal(order.sort().values):
            weighted, drift = weighted[:, order], drift[order[:, None], order]
        self._inputs = _Inputs(inputs, weighted, factors, Hessian(weighted), drift)
        return self._inputs

    def _quantize(self, weight: WeightMapping, inputs: _Inputs, adds_to_residual: bool) -> Tensor:
        """Save one matrix, and return its quantized values in its module's layout."""
        self._meter.detail, type = f"calibrating {weight.name}", self._types[weight.name]
        matrix = self._source.matrix(weight)
        missing = matrix @ inputs.drift
        if adds_to_residual:
            residual = self._residual_drift * inputs.token_weights
            missing += residual.T @ inputs.quantized / len(residual)
        matrix += _CORRECTION * inputs.hessian.solve(missing)
        if type is Type.Q8_0:
            data = encode(matrix.cpu().numpy(), type)
            blocks = np.frombuffer(data, np.uint8).reshape(len(matrix), -1)
            values = self._source.on_device(gguf.dequantize(blocks, type))
            self._meter.advance(matrix.numel())
        else:
            advance = partial(self._meter.advance, BLOCK * len(matrix))
            grid, codes, self.errors[weight.name] = inputs.hessian.round(matrix, type, advance)
            data, values = grid.pack(codes), grid.values(codes)
        self._save(weight.name, type, data)
        return self._source.as_linear(weight, values)

    def _halves(self, activations: Tensor) -> tuple[Tensor, Tensor]:
        """Return the source model's and the quantized model's tokens, without those held out."""
        both = activations.reshape(2, -1, activations.shape[-1])[:, : self._fitted_tokens]
        return both[0], both[1]
