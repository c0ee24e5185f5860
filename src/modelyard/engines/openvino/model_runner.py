"""The forward pass: the compiled graph and its KV cache tensors."""

from itertools import accumulate, pairwise
from pathlib import Path
from typing import Any

import numpy as np
import openvino as ov
from numpy.typing import NDArray

from modelyard.engines.openvino.graph import DecoderGraph
from modelyard.engines.openvino.rope import RotaryEmbedding
from modelyard.engines.openvino.scheduler import ScheduledChunk, Sequence
from modelyard.engines.openvino.support import TUNINGS
from modelyard.engines.openvino.weights import GgufWeights


class ModelRunner:
    def __init__(self, file: Path, tuning: str, num_blocks: int, threads: int) -> None:
        self._weights = GgufWeights(file)
        self.vocab_size, self._rope = self._weights.vocab_size, RotaryEmbedding(self._weights)
        # With pinning, two replicas would pin their threads to the same cores.
        config = TUNINGS[tuning] | {"INFERENCE_NUM_THREADS": threads, "ENABLE_CPU_PINNING": False}
        compiled = ov.Core().compile_model(DecoderGraph(self._weights).build(), "CPU", config)
        self._request, self._kv_caches = compiled.create_infer_request(), []
        self._inputs: dict[str, NDArray[Any]] = {}
        for port in (port for port in compiled.inputs if "_cache." in port.any_name):
            block_shape = [size.get_length() for size in list(port.partial_shape)[1:]]
            cache = ov.Tensor(port.element_type, [num_blocks, *block_shape])
            self._request.set_tensor(port, cache)
            self._kv_caches.append(cache.data)
        # By the end of the first step, OpenVINO has repacked every weight for its kernels.
        self.forward([ScheduledChunk(Sequence([0], block_table=[0]), 0, 1)])
        self._weights.scratch.page_out()

    def forward(self, batch: list[ScheduledChunk]) -> list[NDArray[np.float32]]:
        """Write the batch to the KV cache, and return each chunk's last `num_logits` logits.

        The next call overwrites the returned arrays.
        """
        offsets = [0, *accumulate(len(chunk.token_ids) for chunk in batch)]
        counts = [chunk.num_logits for chunk in batch]
        spans = (range(end - count, end) for end, count in zip(offsets[1:], counts, strict=True))
        metadata = {
            "past_lens": [chunk.start for chunk in batch],
            "subsequence_begins": offsets,
            "block_indices": [block for chunk in batch for block in chunk.block_table],
            "block_indices_begins": [0, *accumulate(len(chunk.block_table) for chunk in batch)],
            "max_context_len": max(chunk.end for chunk in batch),
            "logits_indices": [index for span in spans for index in span],
        }
        inputs = {
            "embeddings": self._weights.embed([id for chunk in batch for id in chunk.token_ids]),
            **self._rope.cos_sin([i for chunk in batch for i in range(chunk.start, chunk.end)]),
            **{name: np.array(value, np.int32) for name, value in metadata.items()},
        }
        for name, value in inputs.items():
            self._set_input(name, value)
        self._request.infer(share_outputs=True)  # This releases the GIL.
        logits = np.asarray(self._request.get_output_tensor().data)
        return [logits[start:end] for start, end in pairwise([0, *accumulate(counts)])]

    def copy_block(self, source: int, target: int) -> None:
        for cache in self._kv_caches:
            cache[target] = cache[source]

    def _set_input(self, name: str, value: NDArray[Any]) -> None:
        """Overwrite an input's tensor if it has the right shape, since that is quicker."""
        if name in self._inputs and self._inputs[name].shape == value.shape:
            self._inputs[name][...] = value
        else:
            self._request.set_tensor(name, tensor := ov.Tensor(value))
            self._inputs[name] = tensor.data
