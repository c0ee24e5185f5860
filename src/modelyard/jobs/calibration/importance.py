"""Importance weights: the mean square of each input channel of each matrix."""

from functools import partial
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch
from torch import Tensor

from modelyard.core.progress import Meter, Progress
from modelyard.jobs.calibration.blocks import fit_grid
from modelyard.jobs.calibration.source import Projection, SourceModel, intercepted
from modelyard.jobs.calibration.text import require_finite, token_weights
from modelyard.packaging.gguf.writer import GgufEntry

# By GGUF name, with a row for each expert, or else one row.
Importance = dict[str, Tensor]
_PRIOR_TOKENS = 8  # An expert that sees few tokens leans towards equal weights.


def collect_importance(source: SourceModel, ids: Tensor, progress: Progress) -> Importance:
    importance: Importance = {}
    meter = Meter(progress, len(source.projections), "measuring importance")

    def observe(projection: Projection, forward: Any, inputs: Tensor, *routing: Tensor) -> Any:
        tokens = inputs.reshape(-1, inputs.shape[-1])
        if projection.has_experts:
            importance.update(_of_experts(source, projection, tokens, routing[0]))
        else:
            row = _mean_square(tokens)[source.input_order(projection.weights[0])]
            importance.update({weight.name: row[None] for weight in projection.weights})
        meter.advance(1)
        return forward(inputs, *routing)

    with intercepted({each.module: partial(observe, each) for each in source.projections}):
        source.logits(ids, ids.new_zeros(1))
    return importance


def quantize_weighted(entry: GgufEntry, importance: Tensor, meter: Meter) -> bytes:
    """Round each weight to its nearest value, with scales that favour the important columns."""
    meter.detail, packed = f"quantizing {entry.name}", []
    for start, stop in entry.tensor.blocks():
        rows = torch.tensor(entry.tensor.read(start, stop), device=importance.device)
        matrices = (rows, importance[start:stop]) if rows.ndim == 3 else (rows[None], importance)
        for matrix, weights in zip(*matrices, strict=True):
            grid = fit_grid(matrix, weights, entry.type)
            packed.append(grid.pack(grid.round(matrix)))
        meter.advance(rows.numel())
    return b"".join(packed)


def write_importance_matrix(file: Path, importance: Importance, ids: Tensor) -> None:
    """Write the file that llama-quantize reads with --imatrix."""
    writer = gguf.GGUFWriter(file, "imatrix")
    writer.add_type("imatrix")
    writer.add_array("imatrix.datasets", ["calibration text"])
    writer.add_uint32("imatrix.chunk_count", ids.shape[0])
    writer.add_uint32("imatrix.chunk_size", ids.shape[1])
    for name, rows in importance.items():
        writer.add_tensor(f"{name}.in_sum2", rows.cpu().numpy())
        writer.add_tensor(f"{name}.counts", np.ones((len(rows), 1), np.float32))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def _of_experts(
    source: SourceModel, projection: Projection, tokens: Tensor, routes: Tensor
) -> Importance:
    """Measure each expert on the tokens that are routed to it."""
    experts = projection.module
    while hasattr(experts, "base_layer"):  # An adapter wraps it once for each of its tensors.
        experts = experts.base_layer
    fused = next(w for w in projection.weights if w.source.endswith("gate_up_proj"))
    stacked, biases = source.weights.tensors[fused], getattr(experts, "gate_up_proj_bias", None)
    is_transposed = source.weights.architecture.transposes_experts
    inputs, activations = [], []
    for expert in range(stacked.shape[0]):
        routed = tokens[(routes == expert).any(-1).flatten()]
        matrix = source.on_device(stacked.read(expert, expert + 1)[0])
        gate_up = routed @ (matrix if is_transposed else matrix.T)
        if biases is not None:
            gate_up += biases[expert].to(gate_up)
        inputs.append(_mean_square(routed))
        activations.append(_mean_square(experts._apply_gate(gate_up)))
    return {
        weight.name: torch.stack(inputs if weight.source == fused.source else activations)
        for weight in projection.weights
    }


def _mean_square(tokens: Tensor) -> Tensor:
    """Return each channel's mean square, relative to the average channel's."""
    sums = require_finite((tokens * token_weights(tokens)).square_().sum(0))
    relative = (sums / sums.mean()).nan_to_num_(0)
    return (len(tokens) * relative + _PRIOR_TOKENS) / (len(tokens) + _PRIOR_TOKENS)
