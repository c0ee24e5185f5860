"""The source model under transformers, and which of its modules computes each GGUF tensor."""

from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from modelyard.jobs.reference.decoder import ReferenceDecoder
from modelyard.packaging.architectures.base import LM_HEAD, WeightMapping
from modelyard.packaging.gguf.quantize import is_quantizable
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.tensor import LazyTensor
from modelyard.packaging.weights import CheckedWeights, strip_wrappers

# Replaces a module's forward method. It gets that method, and then its arguments.
Interceptor = Callable[..., Any]


class Projection(NamedTuple):
    """A module that multiplies by a matrix, or by one for each expert."""

    module: Any
    weights: list[WeightMapping]  # A fused matrix may become several GGUF tensors.

    @property
    def has_experts(self) -> bool:
        return len(self.weights[0].shape) == 3


class SourceModel:
    def __init__(self, view: CheckpointView, weights: CheckedWeights, device: str) -> None:
        self.weights, self.device = weights, device
        self.model = ReferenceDecoder(view, device).model.requires_grad_(False)
        # An adapter's wrapper has the name of the module that it wraps.
        self._modules = {strip_wrappers(name): each for name, each in self.model.named_modules()}
        self._by_name = {weight.name: weight for weight in weights.tensors}
        by_module = defaultdict(list)
        for weight, tensor in weights.tensors.items():
            is_table = weight.source == LM_HEAD or "token_embd" in weight.name
            if is_quantizable(weight.name, weight.to_gguf(tensor).shape) and not is_table:
                by_module[self.module_of(weight.name)].append(weight)
        self.projections = [Projection(*each) for each in by_module.items()]

    def module_of(self, name: str) -> Any:
        """Return the module that owns a GGUF tensor, or None if the file has no such tensor."""
        weight = self._by_name.get(name)
        return self._modules[weight.source.rpartition(".")[0]] if weight else None

    def matrix(self, weight: WeightMapping) -> Tensor:
        """Read a tensor in its GGUF layout, with any adapter merged."""
        return self.on_device(weight.to_gguf(self.weights.tensors[weight]).read_all())

    def on_device(self, values: np.ndarray) -> Tensor:
        return torch.from_numpy(np.array(values, order="C")).to(self.device)

    def input_order(self, weight: WeightMapping) -> Tensor:
        """Return the module's input channel for each column of a matrix in its GGUF layout."""
        axis = 0 if self.weights.architecture.stores_transposed else 1
        channels = np.indices(weight.shape, np.float32, sparse=True)[axis]
        labels = np.broadcast_to(channels, weight.shape)
        mapped = weight.to_gguf(LazyTensor(weight.shape, "F32", lambda a, b: labels[a:b]))
        return self.on_device(mapped.read(*next(mapped.blocks()))[0]).long()

    def as_linear(self, weight: WeightMapping, matrix: Tensor) -> Tensor:
        """Return a GGUF matrix as (outputs, inputs), in the order that its module uses."""
        stored = self.on_device(weight.from_gguf(matrix.cpu().numpy()))
        return stored.T if self.weights.architecture.stores_transposed else stored

    def logits(self, ids: Tensor, positions: Tensor) -> Tensor:
        """Run the model, and return the logits only at `positions` of the flattened batch."""

        def at_positions(forward: Any, hidden: Tensor) -> Any:
            return forward(hidden.flatten(0, 1)[positions][None])

        with intercepted({self.model.get_output_embeddings(): at_positions}):
            logits: Tensor = self.model(input_ids=ids, use_cache=False).logits[0]
        return logits


@contextmanager
def intercepted(interceptors: dict[Any, Interceptor]) -> Iterator[None]:
    """Send each module's forward pass through its interceptor, inside the module's own hooks."""
    originals = {module: module.forward for module in interceptors}
    for module, interceptor in interceptors.items():
        module.forward = partial(interceptor, module.forward)
    try:
        yield
    finally:
        for module, forward in originals.items():
            module.forward = forward
