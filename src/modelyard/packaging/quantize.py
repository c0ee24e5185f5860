"""Which type each tensor is stored in, and its bytes in that type."""

import math

import gguf
import numpy as np
from gguf import GGMLQuantizationType as Type

from modelyard.packaging.tensor import Floats

_MAX_FLOAT16 = float(np.finfo(np.float16).max)
# Each block's scale is a float16, so a weight can be this many times the largest of those.
_STEPS = {Type.Q8_0: 127, Type.Q5_0: 16, Type.Q4_0: 8}
_VOCABULARY_TENSORS = ("token_embd.weight", "output.weight")


def type_for(name: str, shape: tuple[int, ...], stored_as: str, quant: str) -> Type:
    if len(shape) == 1 or name == "position_embd.weight":
        return Type.F32  # tiny, and engines add or multiply them in float32
    type = Type[quant.upper()]
    if name in _VOCABULARY_TENSORS and stored_bytes(256, type) < 256:
        type = Type.Q8_0  # every logit passes through these, so they lose most by going lower
    if shape[-1] % gguf.GGML_QUANT_SIZES[type][0] == 0:
        return type
    return Type.Q8_0 if shape[-1] % 32 == 0 else Type.__members__.get(stored_as, Type.F32)


def file_type(quant: str) -> gguf.LlamaFileType:
    special = {"f32": "ALL_F32", "mxfp4": "MOSTLY_MXFP4_MOE"}
    return gguf.LlamaFileType[special.get(quant, f"MOSTLY_{quant.upper()}")]


def stored_bytes(weights: int, type: Type) -> int:
    block, size = gguf.GGML_QUANT_SIZES[type]
    return weights * size // block


def largest_weight(type: Type) -> float:
    if type in (Type.F32, Type.BF16, Type.MXFP4):
        return math.inf
    return _MAX_FLOAT16 * _STEPS.get(type, 1)


def encode(rows: Floats, type: Type) -> bytes:
    return gguf.quants.quantize(rows, type).tobytes()
