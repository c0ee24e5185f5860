"""Rotary positions, with whatever scaling the file asks for."""

import math

import numpy as np
from numpy.typing import NDArray

from modelyard.engines.openvino.support import head_size
from modelyard.engines.openvino.weights import Weights

_YARN_TURNS = 32, 1  # over the original context: more are left alone, and fewer wholly stretched


class Rope:
    def __init__(self, weights: Weights) -> None:
        setting, size = weights.header.of_model, head_size(weights.header)
        base, pairs = setting("rope.freq_base", 10_000), np.arange(size // 2)
        scaling = setting("rope.scaling.type", "linear")
        stretch = 1 if scaling == "none" else setting("rope.scaling.factor") or 1
        stretched = np.ones(len(pairs))
        self._gain = setting("rope.scaling.attn_factor", 1)
        if scaling == "yarn":
            context = setting("rope.scaling.original_context_length", setting("context_length"))
            fast, slow = (size / 2 * math.log(context / (math.tau * t), base) for t in _YARN_TURNS)
            first, last = max(math.floor(fast), 0), min(math.ceil(slow), size - 1)
            stretched = np.clip((pairs - first) / max(last - first, 1e-3), 0, 1)
            self._gain *= 1 + 0.1 * math.log(stretch)
        self._frequencies = base ** (-2 * pairs / size) * (1 - stretched + stretched / stretch)
        if "rope_freqs.weight" in weights:
            self._frequencies /= weights.vector("rope_freqs.weight")

    def at(self, positions: list[int]) -> dict[str, NDArray[np.float32]]:
        angles = np.tile(np.outer(positions, self._frequencies), 2)[:, None, None]
        waves = {"cos": np.cos(angles), "sin": np.sin(angles)}
        return {name: (self._gain * wave).astype(np.float32) for name, wave in waves.items()}
