"""Rotary positions: the base and the scaling, under either generation of config keys."""

import math
from typing import Any, Self

import numpy as np
from gguf import GGUFWriter, RopeScalingType
from pydantic import BaseModel, PositiveFloat, PositiveInt

from modelyard.packaging.architectures.base import unsupported
from modelyard.packaging.config import parse_config
from modelyard.packaging.tensor import Tensor, constant

_SUPPORTED = ("default", "dynamic", "linear", "llama3", "yarn", "longrope")


class Rope(BaseModel, frozen=True):
    rope_type: str
    rope_theta: PositiveFloat
    context: PositiveInt
    original_max_position_embeddings: PositiveInt
    partial_rotary_factor: PositiveFloat = 1
    factor: PositiveFloat | None = None
    attention_factor: PositiveFloat | None = None
    low_freq_factor: float = 1
    high_freq_factor: float = 4
    long_factor: list[float] = []
    short_factor: list[float] = []

    @classmethod
    def parse(cls, scaling: dict[str, Any], **defaults: Any) -> Self:
        given = {key: value for key, value in scaling.items() if value is not None}
        kind = given.get("rope_type") or given.get("type") or "default"
        kind = "longrope" if kind == "su" or "long_factor" in given else kind
        if kind not in _SUPPORTED:
            raise unsupported(f"{kind} RoPE scaling")
        # llama.cpp has YaRN's usual ramp built in.
        usual = {"beta_fast": 32, "beta_slow": 1, "truncate": True, "mscale_all_dim": 0}
        if kind == "yarn" and (odd := [k for k, v in usual.items() if given.get(k, v) != v]):
            raise unsupported(f"YaRN with {odd[0]} = {given[odd[0]]}")
        return parse_config(cls, {**defaults, **given, "rope_type": kind}, "config.json")

    @property
    def stretch(self) -> float:
        return self.factor or self.context / self.original_max_position_embeddings

    @property
    def max_context(self) -> int:
        """Users who add YaRN often leave `max_position_embeddings` as it was."""
        stretched = int(self.original_max_position_embeddings * self.stretch)
        return max(self.context, stretched) if self.rope_type == "yarn" else self.context

    def describe(self, writer: GGUFWriter, head_size: int) -> None:
        writer.add_rope_freq_base(self.rope_theta)
        writer.add_rope_dimension_count(self._dimensions(head_size))
        if self.rope_type in ("linear", "yarn"):
            writer.add_rope_scaling_type(RopeScalingType(self.rope_type))
            writer.add_rope_scaling_factor(self.stretch)
        if self.rope_type in ("yarn", "longrope"):
            writer.add_rope_scaling_orig_ctx_len(self.original_max_position_embeddings)
        if self.rope_type == "yarn" and self.attention_factor:
            # The engine multiplies this by YaRN's own factor; transformers takes it in its place.
            own = 0.1 * math.log(max(self.stretch, 1)) + 1
            writer.add_rope_scaling_attn_factors(self.attention_factor / own)
        if self.rope_type == "longrope":
            growth = math.log(max(self.stretch, 1)) / math.log(
                self.original_max_position_embeddings
            )
            writer.add_rope_scaling_attn_factors(self.attention_factor or math.sqrt(1 + growth))

    def tensors(self, head_size: int) -> dict[str, Tensor]:
        """What to divide each frequency by, for the scalings that treat them differently."""
        if self.rope_type == "longrope":
            return {
                "rope_factors_long.weight": constant(self.long_factor),
                "rope_factors_short.weight": constant(self.short_factor),
            }
        if self.rope_type != "llama3":
            return {}
        dimensions = self._dimensions(head_size)
        wavelengths = 2 * np.pi * self.rope_theta ** (np.arange(0, dimensions, 2) / dimensions)
        turns = self.original_max_position_embeddings / wavelengths
        band = self.high_freq_factor - self.low_freq_factor or 1e-9
        kept = np.clip((turns - self.low_freq_factor) / band, 0, 1)
        return {"rope_freqs.weight": constant(1 / (kept + (1 - kept) / self.stretch))}

    def _dimensions(self, head_size: int) -> int:
        return int(head_size * self.partial_rotary_factor)
