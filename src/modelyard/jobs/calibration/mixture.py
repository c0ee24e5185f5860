"""Choosing the tensors that get more bits, so that a model meets a KL target at the least size.

To second order, the KL divergence that a matrix causes is the variance of its output's error times
the mean square of the log-likelihood's gradient with respect to that output (its sensitivity).
"""

from collections import defaultdict
from functools import partial
from typing import Any

import torch
from gguf import GGMLQuantizationType as Type
from torch import Tensor
from torch.utils.checkpoint import checkpoint
from transformers.modeling_layers import GradientCheckpointingLayer

from modelyard.core.progress import Progress
from modelyard.jobs.calibration.source import Interceptor, SourceModel, intercepted
from modelyard.packaging.gguf.quantize import stored_bytes

# Each type's squared error, relative to q4_0's. The OpenVINO engine reads all three.
_RELATIVE_ERROR = {Type.Q4_0: 1.0, Type.Q5_0: 1 / 4, Type.Q8_0: 1 / 256}
# Engines multiply these as one matrix, so they get one type.
_FUSED = {".attn_k.": ".attn_q.", ".attn_v.": ".attn_q.", ".ffn_gate": ".ffn_up"}
_SEQUENCES, _SEQUENCES_PER_PASS = 12, 3


def measure_sensitivity(source: SourceModel, ids: Tensor, progress: Progress) -> dict[str, float]:
    """Return each matrix's sensitivity, from a backward pass that recomputes layer by layer."""
    sensitivity: dict[str, float] = defaultdict(float)
    batches = ids[:_SEQUENCES].split(_SEQUENCES_PER_PASS)
    steps = iter(range(len(batches) * len(source.projections)))

    def record(names: list[str], gradient: Tensor) -> None:
        for name in names:
            sensitivity[name] += float(gradient.square().mean())
        progress(next(steps) / len(batches) / len(source.projections), "measuring sensitivity")

    def observe(names: list[str], forward: Any, *inputs: Tensor) -> Tensor:
        output: Tensor = forward(*inputs)
        if output.requires_grad:
            output.register_hook(partial(record, names))
        return output

    layers = (m for m in source.model.modules() if isinstance(m, GradientCheckpointingLayer))
    interceptors: dict[Any, Interceptor] = {
        **dict.fromkeys(layers, _recomputed),
        **{p.module: partial(observe, [w.name for w in p.weights]) for p in source.projections},
        source.model.get_input_embeddings(): lambda forward, ids: forward(ids).requires_grad_(),
    }
    generator = torch.Generator(source.device).manual_seed(0)
    # A module's weights are float32 only during its forward pass, so autograd must hold those.
    hold_weights = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)
    with intercepted(interceptors), hold_weights:
        for batch in batches:
            logits = source.logits(batch, torch.arange(batch.numel(), device=batch.device))
            labels = torch.multinomial(logits.detach().softmax(-1), 1, generator=generator)[:, 0]
            torch.nn.functional.cross_entropy(logits, labels, reduction="sum").backward()
    return sensitivity


def allocate_bits(
    damage: dict[str, float], sizes: dict[str, int], allowed_share: float
) -> dict[str, Type]:
    """Return the types that leave at most `allowed_share` of the damage that all q4_0 does.

    Each step widens the tensors that remove the most damage for each added byte.
    """
    groups = defaultdict(list)
    for name in damage:
        groups[_group_of(name)].append(name)
    steps = []
    for names in groups.values():
        total, size = sum(damage[name] for name in names), sum(sizes[name] for name in names)
        for narrow, wide in ((Type.Q4_0, Type.Q5_0), (Type.Q5_0, Type.Q8_0)):
            gain = total * (_RELATIVE_ERROR[narrow] - _RELATIVE_ERROR[wide])
            cost = stored_bytes(size, wide) - stored_bytes(size, narrow)
            steps.append((gain / cost, gain, names, wide))
    types, excess = dict.fromkeys(damage, Type.Q4_0), (1 - allowed_share) * sum(damage.values())
    for _, gain, names, wide in sorted(steps, key=lambda step: -step[0]):
        if excess <= 0:
            break
        types |= dict.fromkeys(names, wide)
        excess -= gain
    return types


def _recomputed(forward: Any, *args: Any, **kwargs: Any) -> Any:
    """Keep only a layer's inputs. The non-reentrant form would override our saved-tensor hooks."""
    return checkpoint(partial(forward, **kwargs), *args, use_reentrant=True)


def _group_of(name: str) -> str:
    for part, leader in _FUSED.items():
        name = name.replace(part, leader)
    return name
