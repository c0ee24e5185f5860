"""Reference logits from an artifact's own weights, running under transformers.

transformers can load GGUF by itself, but it drops RoPE scaling, biases and Gemma's settings.
"""

from collections import defaultdict
from collections.abc import Callable, Iterator
from functools import partial, reduce
from pathlib import Path
from typing import Any

import gguf
import numpy as np
import torch

from modelyard.client.folders import read_json
from modelyard.core.errors import Code, ModelyardError
from modelyard.core.extras import require_extra
from modelyard.engines.sampler import Floats
from modelyard.engines.transformers.loading import load_model
from modelyard.jobs.reference import prepare_transformers
from modelyard.jobs.reference.decoder import load_decoder, parameters_read_by, swap_during_forward
from modelyard.packaging.architectures import architecture_of
from modelyard.packaging.architectures.base import WeightMapping
from modelyard.packaging.gguf.header import mapped, read_header
from modelyard.packaging.sources.view import CheckpointView
from modelyard.packaging.weights import strip_wrappers
from modelyard.schemas.layout import CONFIG

_PREFILL_CHUNK_TOKENS = 512  # limits the memory that logits take


class _TransformersReference:
    _model: Any

    def read(self, prompt: list[int], reply: list[int]) -> Iterator[Floats]:
        """Yield the logits that precede each token of the reply."""
        ids, first, kv_cache = (prompt + reply)[:-1], len(prompt) - 1, None
        for start in range(0, len(ids), _PREFILL_CHUNK_TOKENS):
            with torch.inference_mode():
                chunk = torch.tensor([ids[start : start + _PREFILL_CHUNK_TOKENS]])
                output = self._model(input_ids=chunk, cache=kv_cache, use_cache=True)
            kv_cache = output.cache
            yield from output.logits[0, max(first - start, 0) :].numpy()


class AsStored(_TransformersReference):
    """A safetensors artifact, which transformers loads directly."""

    def __init__(self, folder: Path, quant: str) -> None:
        prepare_transformers()
        if quant in ("awq", "gptq"):
            message = f"transformers needs GPU kernels to load {quant}."
            raise ModelyardError(Code.UNSUPPORTED, message, "Release it as fp8 or bf16.")
        if quant == "compressed-tensors":
            require_extra("vllm", f"Reading {quant}")
        self._model = load_model(folder, torch.float32)


class Dequantized(_TransformersReference):
    """A GGUF artifact, whose weights are dequantized only during each module's forward pass."""

    def __init__(self, view: CheckpointView, file: Path) -> None:
        prepare_transformers()
        self._model = load_decoder(view).eval()
        with file.open("rb") as stream:
            header = read_header(stream, file.name)
        tensors = {info.name: info for info in header.tensors}

        def dequantize_part(weight: WeightMapping) -> Floats:
            info = tensors.get(weight.name, tensors["token_embd.weight"])  # a tied LM head
            values = gguf.dequantize(mapped(file, header, info), info.type)
            return weight.from_gguf(values.reshape(info.shape[::-1]))

        def dequantize(parts: list[WeightMapping]) -> Any:
            return torch.from_numpy(
                np.array(reduce(np.add, map(dequantize_part, parts)), order="C")
            )

        architecture = architecture_of(read_json(view.folder / CONFIG), "the checkpoint")
        weights: dict[str, list[WeightMapping]] = defaultdict(list)
        for weight in architecture.weights():
            weights[weight.source].append(weight)
        for prefix, module in self._model.named_modules():
            swaps: list[tuple[Any, Callable[[], Any]]] = [
                (parameter, partial(dequantize, parts))
                for name, parameter in parameters_read_by(module, prefix)
                if (parts := weights.get(strip_wrappers(name)))
            ]
            swap_during_forward(module, swaps)
        for buffer in self._model.buffers():
            buffer.data = buffer.data.float() if buffer.is_floating_point() else buffer.data
